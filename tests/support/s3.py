"""Real S3 servers on loopback: SeaweedFS, whose bucket "public" anyone may read, and MinIO."""

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import botocore.config
import botocore.session
from botocore.exceptions import BotoCoreError, ClientError

from streamvit.io.remote import s3
from tests.support.servers import free_ports

S3_KEY, S3_SECRET = "tester", "s3cr3t-of-the-tests"
_WEED = Path(__file__).parents[2] / ".seaweedfs/bin/weed"
_MINIO = Path(__file__).parents[2] / ".minio/bin/minio"
_IDENTITIES = [
    {
        "name": "tester",
        "credentials": [{"accessKey": S3_KEY, "secretKey": S3_SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    },
    {"name": "anonymous", "actions": ["Read:public", "List:public"]},
]


def use_endpoint(endpoint, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": S3_KEY,
        "SECRET_ACCESS_KEY": S3_SECRET,
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": "absent",
        "SHARED_CREDENTIALS_FILE": "absent",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3._system.cache_clear()


class _Server:
    """Each test has the keys that start with the name of its own folder."""

    def __init__(self, folder, port):
        self._folder, self._process = folder, None
        self.endpoint = f"http://127.0.0.1:{port}"
        self.client = botocore.session.get_session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=S3_KEY,
            aws_secret_access_key=S3_SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )

    def _start(self, command, environment=None):
        log, deadline = self._folder / "log", time.monotonic() + 120
        with log.open("a") as stream:
            self._process = subprocess.Popen(
                command, cwd=self._folder, env=environment, stdout=stream, stderr=stream
            )
        while True:
            with suppress(BotoCoreError, ClientError):
                for bucket in ("zoo", "public"):
                    with suppress(ClientError):
                        self.client.create_bucket(Bucket=bucket)
                    self.client.put_object(Bucket=bucket, Key="ready", Body=b"yes")
                return
            assert self._process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.3)

    def close(self):
        self._process.kill()
        self._process.wait()

    def use(self, monkeypatch):
        use_endpoint(self.endpoint, monkeypatch)

    def address(self, name, bucket="zoo"):
        return f"s3://{bucket}/{Path.cwd().name}/{name}"

    def put(self, path, bucket="zoo"):
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            key = f"{Path.cwd().name}/{file}"
            self.client.put_object(Bucket=bucket, Key=key, Body=file.read_bytes())
        return self.address(path, bucket)

    def names(self, folder=""):
        prefix = f"{Path.cwd().name}/{folder}"
        found = self.client.list_objects_v2(Bucket="zoo", Prefix=prefix).get("Contents", ())
        return [each["Key"].removeprefix(prefix) for each in found]

    def files(self, folder=""):
        prefix = f"{Path.cwd().name}/{folder}"
        return {
            name: self.client.get_object(Bucket="zoo", Key=prefix + name)["Body"].read()
            for name in self.names(folder)
        }

    def open_uploads(self):
        found = self.client.list_multipart_uploads(Bucket="zoo").get("Uploads", ())
        return [each for each in found if each["Key"].startswith(f"{Path.cwd().name}/")]


class Seaweed(_Server):
    def __init__(self, folder):
        assert _WEED.exists(), "`make test-all` installs SeaweedFS."
        (folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
        services = ("s3", "master", "volume", "filer")
        names = [f"{each}.port{kind}" for each in services for kind in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        super().__init__(folder, self._ports["s3.port"])

    def start(self):
        command = [_WEED, "server", "-ip=127.0.0.1", f"-dir={self._folder}", "-s3"]
        command += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
        command += ["-master.volumeSizeLimitMB=1024", "-volume.max=40", "-master.raftHashicorp"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        self._start(command + [f"-{name}={port}" for name, port in self._ports.items()])


class Minio(_Server):
    def __init__(self, folder):
        assert _MINIO.exists(), "`make test-all` installs MinIO."
        super().__init__(folder, *free_ports(1))

    def start(self):
        # With no console, and no search for updates, it talks to nobody but the tests.
        settings = {"ROOT_USER": S3_KEY, "ROOT_PASSWORD": S3_SECRET, "UPDATE": "off"}
        settings |= {"BROWSER": "off", "CALLHOME_ENABLE": "off"}
        environment = {f"MINIO_{name}": value for name, value in settings.items()}
        address = self.endpoint.removeprefix("http://")
        command = [
            _MINIO,
            "server",
            "--quiet",
            "--address",
            address,
            "--certs-dir",
            "certs",
            "data",
        ]
        self._start(command, environment | {"HOME": str(self._folder)})
