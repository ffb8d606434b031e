"""The settings of an adapter of peft's: which can be followed, and what they say of each layer."""

import re
from collections.abc import Callable

from streamvit.checkpoint.adapters.changes import Settings, Training
from streamvit.checkpoint.side_files import ADAPTER_CONFIG, Config
from streamvit.errors import ConfigError, Error, listing
from streamvit.io.remote.paths import Location

_READ = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("fan_in_fan_out", "init_lora_weights", "modules_to_save", "trainable_token_indices"),
    *("target_parameters", "task_type", "auto_mapping", "base_model_name_or_path", "peft_version"),
}
# These say how it was trained, or only what its tensors show too.
_IDLE = {
    *("revision", "inference_mode", "runtime_config", "lora_dropout", "bias", "lora_bias"),
    *("merge_weights", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "ensure_weight_tying", "megatron_core", "qalora_group_size"),
    *("velora_config", "monteclora_config"),
    # Those of a start, which stay in the config when the adapter is converted to a plain one.
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
}
# peft does not merge these either.
_NEVER_MERGED = {
    "alora_invocation_tokens": "acts only after those tokens",
    "arrow_config": "chooses among several adapters for each token",
    "layer_replication": "gives the model further blocks",
    "use_qalora": "pools its inputs",
}
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_CONVERTIBLE_STARTS = ("pissa", "corda", "astra", "olora", "lora_ga")
_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
# Earlier versions took a stack of [out, in] for one of [in, out].
_FIRST_UPRIGHT_VERSION = [0, 19, 1]
# Python's regular expressions can take exponential time, with repeats that are many or nested.
_RISKY = re.compile(r"\)[*+{]|(?:[^*+{?|]*[*+{?]){4}|(?:[^(]*\(){5}")
_LONGEST_PATTERN = 300


def check(config: Config, path: Location) -> None:
    """Refuse an adapter that does more than add its products to the base as it is."""
    kind, start = config.get("peft_type"), config.get("init_lora_weights", True)
    by_peft = "If peft's merge_and_unload takes it, merge it with that."
    if kind != "LORA":
        raise Error(
            f"The adapter {path} has peft_type={kind!r:.60}, and streamvit merges LoRA. {by_peft}"
        )
    if key := next(filter(config.get, _NEVER_MERGED), None):
        raise Error(
            f"The adapter {path} has {key}, so it {_NEVER_MERGED[key]}, which merged weights "
            "cannot do. Keep it unmerged, and load it with peft."
        )
    if str(start).lower() not in _PLAIN_STARTS:
        as_plain = "Save it as a plain LoRA, with peft's path_initial_model_for_weight_conversion."
        raise Error(
            f"The adapter {path} has init_lora_weights={start!r:.60}, which may change the base "
            f"too. {as_plain if str(start).lower().startswith(_CONVERTIBLE_STARTS) else by_peft}"
        )
    # Their values are not shown, since one may be a trainer's token.
    if unknown := listing(key[:60] for key in config if config[key] and key not in _READ | _IDLE):
        raise Error(f"The adapter {path} has {unknown}, which streamvit does not know. {by_peft}")


def training(config: Config) -> Training:
    noted, version = config.get("auto_mapping"), str(config.get("peft_version"))
    release = [int(each) for each in re.findall(r"\d{1,6}", version)]
    model_class = str(noted.get("base_model_class") or "") if isinstance(noted, dict) else ""
    return Training(
        "hf",
        base=config.get("base_model_name_or_path"),
        model_class=model_class,
        has_head=bool(re.search("LM|Generation", f"{config.get('task_type')} {model_class}")),
        task=_TASKS.get(str(config.get("task_type")), ""),
        blocks="every block" if _is_for_all_blocks(config) else None,
        is_transposed=bool(config.get("fan_in_fan_out")),
        has_stacks_upright=release >= _FIRST_UPRIGHT_VERSION,
    )


def _is_for_all_blocks(config: Config) -> bool:
    targets = [config.get(key) or [] for key in ("target_modules", "target_parameters")]
    is_narrowed = config.get("layers_to_transform") is not None or config.get("exclude_modules")
    are_plain = all(isinstance(each, list) or each == "all-linear" for each in targets)
    return any(targets) and are_plain and not is_narrowed and not re.search(r"\b\d", str(targets))


def by_layer(settings: Settings, key: str, exceptions: str) -> Callable[[str], float]:
    """Look a setting up by a layer's path. The first exception to match the path's end wins."""
    usual = settings.number(key, settings.config.get(key, 8), least=key == "r")
    patterns = []
    for text, value in settings.get(exceptions, dict).items():
        try:
            if len(text) > _LONGEST_PATTERN or _RISKY.search(text):
                raise re.error("it is too long, or has too many repeats")
            pattern = re.compile(rf"(?<![^.])({text})$")
        except re.error as error:
            raise ConfigError(
                f"The {exceptions} in the {ADAPTER_CONFIG} of {settings.path} has {text!r:.80}, "
                f"and {error.msg}. Name the modules."
            ) from None
        patterns.append((pattern, settings.number(key, value, least=key == "r")))
    return lambda layer: next((value for each, value in patterns if each.search(layer)), usual)
