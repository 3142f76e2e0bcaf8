"""PaddleFormers: decoders that keep a cache object."""

from paddleformers import transformers

from bench.zoo.case import Case, CaseRegistry, bind_keywords, decode_with_cache, make_token_factory

MODELS = CaseRegistry()
DECODER = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "head_dim": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 384,
    "pad_token_id": 0,
}
RUN_WITHOUT_CACHE = bind_keywords(use_cache=False, return_dict=True)


def build_decoder_case(model, config, batch=2, length=48, run=decode_with_cache, **options):
    settings = config(**DECODER | options)
    settings.fuse_rms_norm = False  # its kernel exists only for GPUs
    return Case(getattr(transformers, model)(settings), make_token_factory(batch, length), run)


@MODELS.register
def build_llama():
    return build_decoder_case("LlamaForCausalLM", transformers.LlamaConfig, 4, 96)


@MODELS.register
def build_gemma3():
    return build_decoder_case("Gemma3ForCausalLM", transformers.Gemma3TextConfig, sliding_window=16)


@MODELS.register
def build_phi3():
    return build_decoder_case("Phi3ForCausalLM", transformers.Phi3Config)


@MODELS.register
def build_ernie4_5():
    return build_decoder_case(
        "Ernie4_5ForCausalLM", transformers.Ernie4_5Config, 4, 64, run=RUN_WITHOUT_CACHE
    )


@MODELS.register
def build_gpt_oss():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
    return build_decoder_case(
        "GptOssForCausalLM", transformers.GptOssConfig, sliding_window=16, **experts
    )
