"""PaddleNLP."""

import aistudio_sdk.hub
import paddle

from bench.zoo.case import (
    Case,
    CaseRegistry,
    bind_keywords,
    decode_with_cache,
    make_token_factory,
    make_token_ids,
)

aistudio_sdk.hub.download = None  # PaddleNLP imports this name, which the SDK no longer has

from paddlenlp import layers, seq2vec, transformers  # noqa: E402

MODELS = CaseRegistry()
RECURRENT = ("train",)  # in eval mode Paddle's kernel keeps nothing for a backward pass
ENCODER = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 512,
}


def build_encoder_case(model, config, batch=8, length=64, **options):
    run = bind_keywords(return_dict=True)
    return Case(model(config(**ENCODER | options)), make_token_factory(batch, length), run)


def run_seq2seq(model, source):
    return model(source, decoder_input_ids=source[:, :24], use_cache=False, return_dict=True)


@MODELS.register
def build_bert():
    return build_encoder_case(
        transformers.BertForSequenceClassification, transformers.BertConfig, 8, 96
    )


@MODELS.register
def build_ernie():
    return build_encoder_case(transformers.ErnieForTokenClassification, transformers.ErnieConfig)


@MODELS.register
def build_albert():
    return build_encoder_case(
        transformers.AlbertModel, transformers.AlbertConfig, embedding_size=64
    )


@MODELS.register
def build_roformer():
    return build_encoder_case(
        transformers.RoFormerModel, transformers.RoFormerConfig, embedding_size=128
    )


@MODELS.register
def build_deberta_v2():
    relative = {"relative_attention": True, "position_buckets": 32, "pos_att_type": ["p2c", "c2p"]}
    # The backward of its own dropout fails in this version of Paddle.
    relative |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return build_encoder_case(transformers.DebertaV2Model, transformers.DebertaV2Config, **relative)


@MODELS.register
def build_fnet():
    return build_encoder_case(transformers.FNetModel, transformers.FNetConfig)


@MODELS.register
def build_xlnet():
    config = transformers.XLNetConfig(vocab_size=1000, d_model=128, n_layer=2, n_head=4, d_head=32)
    return Case(transformers.XLNetModel(config), make_token_factory(2, 48))


@MODELS.register
def build_t5():
    config = transformers.T5Config(
        vocab_size=1000, d_model=128, d_kv=32, d_ff=512, num_layers=2, num_heads=4
    )
    return Case(
        transformers.T5ForConditionalGeneration(config), make_token_factory(6, 64), run_seq2seq
    )


@MODELS.register
def build_bart():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 512}
    both = {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=1000, d_model=128, **both)
    return Case(
        transformers.BartForConditionalGeneration(config), make_token_factory(6, 64), run_seq2seq
    )


@MODELS.register
def build_gpt():
    return build_encoder_case(transformers.GPTForCausalLM, transformers.GPTConfig)


@MODELS.register
def build_opt():
    return build_encoder_case(
        transformers.OPTForCausalLM, transformers.OPTConfig, word_embed_proj_dim=128
    )


@MODELS.register
def build_llama():
    config = transformers.LlamaConfig(**ENCODER)
    return Case(transformers.LlamaForCausalLM(config), make_token_factory(2, 48), decode_with_cache)


@MODELS.register
def build_bloom():
    config = transformers.BloomConfig(vocab_size=1000, hidden_size=128, n_layer=3, n_head=4)
    return Case(transformers.BloomForCausalLM(config), make_token_factory(2, 48))


def make_sequences(shape_index):
    batch, length = 8 + shape_index, 32 - 5 * shape_index
    lengths = paddle.randint(4, length, [batch])
    lengths[0] = length
    return make_token_ids(8, 32, shape_index), lengths


class Tagger(paddle.nn.Layer):
    """A sequence tagger, assembled from the suite's GRU and CRF layers."""

    def __init__(self):
        super().__init__()
        self.embedding = paddle.nn.Embedding(1000, 64)
        self.gru = paddle.nn.GRU(64, 64, direction="bidirect")
        self.emission = paddle.nn.Linear(128, 12)
        self.loss = layers.LinearChainCrfLoss(layers.LinearChainCrf(10))

    def forward(self, ids, lengths):
        scores = self.emission(self.gru(self.embedding(ids))[0])
        return self.loss(scores, lengths, ids % 10)


@MODELS.register
def build_gru_crf():
    return Case(Tagger(), make_sequences, gradient_modes=RECURRENT)


@MODELS.register
def build_lstm():
    def make_inputs(shape_index):
        ids, lengths = make_sequences(shape_index)
        return paddle.randn([*ids.shape, 128]), lengths

    model = seq2vec.LSTMEncoder(128, 128, 2, direction="bidirect", pooling_type="max")
    return Case(model, make_inputs, gradient_modes=RECURRENT)
