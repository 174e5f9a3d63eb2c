"""Key names and shapes of the checkpoints that no library class loads, from their projects' source.

They are written out here apart from our modules, so that a wrong name in either shows.
"""


def _norm(name, width, bias=True):
    return {f"{name}.weight": (width,)} | ({f"{name}.bias": (width,)} if bias else {})


def _linear(name, inputs, outputs, bias=True):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def clip_tower(layers=24, width=1024, patch_size=14, image_size=224, heads=16):
    keys = {
        "class_embedding": (width,),
        "positional_embedding": ((image_size // patch_size) ** 2 + 1, width),
        "conv1.weight": (width, 3, patch_size, patch_size),
        "proj": (width, 768),
    }
    keys |= _norm("ln_pre", width) | _norm("ln_post", width)
    for block in (f"transformer.resblocks.{n}" for n in range(layers)):
        keys |= {f"{block}.attn.in_proj_weight": (3 * width, width), f"{block}.attn.in_proj_bias": (3 * width,)}
        keys |= _linear(f"{block}.attn.out_proj", width, width) | _norm(f"{block}.ln_1", width)
        keys |= _linear(f"{block}.mlp.c_fc", width, 4 * width) | _linear(f"{block}.mlp.c_proj", 4 * width, width)
        keys |= _norm(f"{block}.ln_2", width)
    return keys


def lavis_blip2(image_width=1024, width=768, inner=3072, layers=12, queries=32, language_width=2048):
    keys = {"query_tokens": (1, queries, width), "Qformer.bert.embeddings.position_ids": (1, 512)}
    keys |= _norm("ln_vision", image_width) | _norm("Qformer.bert.embeddings.LayerNorm", width)
    for n in range(layers):
        layer = f"Qformer.bert.encoder.layer.{n}"
        for part, source in [("attention", width)] + ([("crossattention", image_width)] if n % 2 == 0 else []):
            keys |= _linear(f"{layer}.{part}.self.query", width, width)
            keys |= _linear(f"{layer}.{part}.self.key", source, width)
            keys |= _linear(f"{layer}.{part}.self.value", source, width)
            keys |= _linear(f"{layer}.{part}.output.dense", width, width)
            keys |= _norm(f"{layer}.{part}.output.LayerNorm", width)
        keys |= _linear(f"{layer}.intermediate_query.dense", width, inner)
        keys |= _linear(f"{layer}.output_query.dense", inner, width) | _norm(f"{layer}.output_query.LayerNorm", width)
    return keys | _linear("t5_proj", width, language_width)


def mpt(layers=24, width=2048, vocabulary=50432):
    keys = {"transformer.wte.weight": (vocabulary, width), "transformer.ln_f.weight": (width,)}
    for block in (f"transformer.blocks.{n}" for n in range(layers)):
        for norm in ("ln_1", "ln_2", "attn.q_ln", "attn.k_ln"):
            keys |= _norm(f"{block}.{norm}", width, bias=False)
        keys |= _linear(f"{block}.attn.Wqkv", width, 3 * width, False)
        keys |= _linear(f"{block}.attn.out_proj", width, width, False)
        keys |= _linear(f"{block}.mlp.mlp_up", width, 4 * width, False)
        keys |= _linear(f"{block}.mlp.mlp_down", 4 * width, width, False)
    return keys


def flamingo(layers=24, width=2048, image_width=1024, depth=6, latents=64, vocabulary=50280):
    def attention(name, width):
        sides = (("to_q", width, 512), ("to_kv", image_width, 1024), ("to_out", 512, width))
        return {f"{name}.{side}.weight": (outputs, inputs) for side, inputs, outputs in sides}

    def feed_forward(name, width):
        up, down = _linear(f"{name}.1", width, 4 * width, False), _linear(f"{name}.3", 4 * width, width, False)
        return _norm(f"{name}.0", width) | up | down

    keys = {"perceiver.latents": (latents, image_width), "lang_encoder.transformer.wte.weight": (vocabulary, width)}
    keys |= _norm("perceiver.norm", image_width)
    for layer in (f"perceiver.layers.{n}" for n in range(depth)):
        keys |= _norm(f"{layer}.0.norm_media", image_width) | _norm(f"{layer}.0.norm_latents", image_width)
        keys |= attention(f"{layer}.0", image_width) | feed_forward(f"{layer}.1", image_width)
    for layer in (f"lang_encoder.transformer.blocks.{n}.gated_cross_attn_layer" for n in range(layers)):
        keys |= {f"{layer}.attn_gate": (1,), f"{layer}.ff_gate": (1,)} | _norm(f"{layer}.attn.norm", width)
        keys |= attention(f"{layer}.attn", width) | feed_forward(f"{layer}.ff", width)
    return keys
