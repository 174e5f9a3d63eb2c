"""A small SmolVLM that llama.cpp can run, its GGUF files, and the real llama-server."""

import json
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx2
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from audit.victims.local_triton.process import check_ports
from tests.support.tiny import LLAMA, SIDE, VISION, WORDS, redrawn

END = "<end_of_utterance>"
CHAT = (
    "{% for m in messages %}{{ m.role | upper }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<end_of_utterance>\n' }}{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt else '' }}"
)
"""Like the published template, it writes a space before a text and none before an image."""
WIDTHS = {"hidden_size": 64, "intermediate_size": 128}


def smolvlm(folder):
    """With a byte-level tokenizer, because llama.cpp has none for whole words."""
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<pad>", END, "<image>", "<fake_token_around_image>", "<global-img>", *places]
    bare = Tokenizer(models.BPE())
    bare.pre_tokenizer, bare.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    bare.train_from_iterator([" ".join(WORDS[4:]), "\n\n"], trainer)
    words = hf.PreTrainedTokenizerFast(tokenizer_object=bare, pad_token="<pad>", eos_token=END)
    text = LLAMA | WIDTHS | {"model_type": "llama", "vocab_size": bare.get_vocab_size(), "bos_token_id": 0}
    config = hf.Idefics3Config(vision_config=VISION, text_config=text, image_token_id=2, pad_token_id=0)
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 4 * SIDE}, max_image_size={"longest_edge": SIDE})
    processor = hf.Idefics3Processor(images, words, image_seq_len=16, chat_template=CHAT)
    model = redrawn(hf.Idefics3ForConditionalGeneration(config))
    # As a trained model does, it prefers some tokens clearly, and writes no special ones but the end.
    model.lm_head.weight.data *= 3
    model.lm_head.weight.data[2 : len(special)] = 0
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def write_language_model(path, twin):
    import gguf

    config, tokenizer = twin.model.config.text_config, twin.prompter.tokenizer
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    tokens = [*map(tokenizer.id_to_token, range(config.vocab_size))]
    special = tokenizer.get_added_tokens_decoder()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(tokens.index(END))
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT)
    for name, weight in twin.model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring dimensions, where transformers pairs the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if "text_model" in name or "lm_head" in name:
            writer.add_tensor(names.get_name(name.replace("text_model.", ""), [".weight"]), weight.numpy())
    return _finish(writer, path)


def write_projector(path, twin, longest_edge, mean=0.5):
    import gguf

    config, vision = twin.model.config, twin.model.config.vision_config
    writer, names = gguf.GGUFWriter(path, "clip"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(config.text_config.hidden_size)
    writer.add_vision_image_size(vision.image_size)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_block_count(vision.num_hidden_layers)
    writer.add_vision_head_count(vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_projector_scale_factor(config.scale_factor)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([mean] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_preproc_image_size(longest_edge)
    for name, weight in twin.model.state_dict().items():
        if "vision_model" in name or "connector" in name:
            writer.add_tensor(names.get_name(name, [".weight", ".bias"]), weight.numpy())
    return _finish(writer, path)


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def llama_server(model, projector, *options):
    """Yields its port."""
    (port,) = check_ports(0)
    command = ["llama-server", "-m", model, "--mmproj", projector, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "-t", "1", "-c", "2048", "-np", "1", *options]) as server:
        try:
            while True:
                assert server.poll() is None, "llama-server ended"
                with suppress(httpx2.TransportError):
                    if httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


def quantised(model, path, kind):
    subprocess.run(["llama-quantize", model, path, kind, "1"], check=True)
    return path
