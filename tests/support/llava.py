"""LLaVA in the three forms of its authors, and the function that their code computes with it."""

import json
import shutil
from copy import deepcopy
from io import BytesIO
from pathlib import Path

import numpy as np
import peft
import sentencepiece
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

ROWS, SIDE, PATCH, WIDTH, TOWER_WIDTH = 300, 8, 4, 16, 24
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8))
PROMPT = "USER: <image>\nwhat is in the picture? ASSISTANT:"
# Vicuna's tokenizer is in the older form of these files.
_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}


def _randomised(model):
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * 0.3
    return model.eval()


def new_projector():
    layers = torch.nn.Linear(TOWER_WIDTH, WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, WIDTH)
    return _randomised(torch.nn.Sequential(*layers))


def write_json(path, content):
    Path(path).write_text(json.dumps(content))


def _write_tokenizer(folder):
    model, text = BytesIO(), [PROMPT.replace("<image>", ""), "a quick brown fox jumps over dogs"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text * 9), model_writer=model, vocab_size=ROWS, model_type="bpe",
        byte_fallback=True, minloglevel=2, num_threads=1,
        normalization_rule_name="identity", remove_extra_whitespaces=False,  # As Llama's.
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    write_json(folder / "tokenizer_config.json", settings)
    roles = {role: {"content": each, "normalized": False} for role, each in _ROLES.items()}
    write_json(folder / "special_tokens_map.json", roles)


class Release:
    """Writes vicuna/, clip/, llava-v1.5-7b/, llava-projector/ and llava-lora/."""

    def __init__(self, root):
        torch.manual_seed(0)
        self.root = root = Path(root)
        sizes = {"intermediate_size": 20, "num_hidden_layers": 3, "num_attention_heads": 2}
        text = transformers.LlamaConfig(vocab_size=ROWS, hidden_size=WIDTH, **sizes)
        self.language = _randomised(transformers.LlamaForCausalLM(text))
        self.language.save_pretrained(root / "vicuna")
        _write_tokenizer(root / "vicuna")

        vision = {"hidden_size": TOWER_WIDTH, "image_size": SIDE, "patch_size": PATCH, **sizes}
        vision |= {"num_attention_heads": 3, "hidden_act": "gelu", "layer_norm_eps": 0.01}
        words = {"hidden_size": 8, "vocab_size": 9, "bos_token_id": 0, "eos_token_id": 8, **sizes}
        both = transformers.CLIPConfig(vision_config=vision, text_config=words, projection_dim=4)
        both.save_pretrained(root / "clip")
        # OpenAI's are in torch's format, with a buffer that transformers no longer saves.
        ids = {"vision_model.embeddings.position_ids": torch.arange(5)[None]}
        clip = _randomised(transformers.CLIPModel(both)).state_dict() | ids
        torch.save(clip, root / "clip/pytorch_model.bin")
        pictures = {"feature_extractor_type": "CLIPFeatureExtractor", "size": SIDE}
        pictures |= {"crop_size": SIDE, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3}
        write_json(root / "clip/preprocessor_config.json", pictures)
        self.tower = transformers.CLIPVisionModel.from_pretrained(root / "clip")

        self.projector = new_projector()
        trained = self.projector.state_dict(prefix="model.mm_projector.")
        shutil.copytree(root / "vicuna", root / "llava-v1.5-7b")
        rotary = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
        whole = self.language.state_dict() | rotary | trained
        save_file(whole, root / "llava-v1.5-7b/model.safetensors")
        (root / "llava-projector").mkdir()
        torch.save(trained, root / "llava-projector/mm_projector.bin")

        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        self.adapted = peft.get_peft_model(deepcopy(self.language), lora).eval()
        self.adapted.save_pretrained(root / "llava-lora")
        wrapped = {f"base_model.model.{name}": each for name, each in trained.items()}
        torch.save(wrapped, root / "llava-lora/non_lora_trainables.bin")

        config = json.loads((root / "vicuna/config.json").read_text()) | {
            "_name_or_path": "lmsys/vicuna-7b-v1.5",
            "model_type": "llava",
            "architectures": ["LlavaLlamaForCausalLM"],
            "image_aspect_ratio": "pad",
            "mm_vision_tower": "org/model",
            "max_length": 4096,
            "pad_token_id": 0,
            "mm_hidden_size": TOWER_WIDTH,
            "mm_projector_type": "mlp2x_gelu",
            "mm_vision_select_layer": -2,
        }
        for name in ("llava-v1.5-7b", "llava-projector", "llava-lora"):
            write_json(root / name / "config.json", config)

    def pixels(self):
        """Padded to a square with the mean colour, and then as the tower's processor has it."""
        processor = transformers.CLIPImageProcessor.from_pretrained(self.root / "clip")
        colour = tuple(int(255 * each) for each in processor.image_mean)
        square = Image.new("RGB", (PICTURE.width,) * 2, colour)
        square.paste(PICTURE, (0, (PICTURE.width - PICTURE.height) // 2))
        return processor(square, return_tensors="pt").pixel_values

    @torch.no_grad()
    def logits(self, ids, language=None, tower=None):
        """The picture's features take the place of the ids outside the vocabulary."""
        language = language or self.language
        hidden = (tower or self.tower)(self.pixels(), output_hidden_states=True).hidden_states
        embedded = language.get_input_embeddings()(ids.clamp(max=ROWS - 1))
        embedded[ids >= ROWS] = self.projector(hidden[-2][0, 1:])
        return language(inputs_embeds=embedded).logits
