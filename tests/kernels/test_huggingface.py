"""Small random models of transformers with our attention, against their stock attention."""

import copy
import random

import pytest
import torch

import tirx_prof as tp
from tirx_prof.kernels.attention import register_with_transformers
from tirx_prof.kernels.attention.masks import options_for

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.compiler


def models(device, kind="Llama", dtype=torch.float16, **changes):
    """A model with our attention, its stock twin, and two rows of tokens, one left-padded."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config = getattr(transformers, f"{kind}Config")(
        **sizes, **heads, initializer_range=0.1, **changes
    )
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    ours = copy.deepcopy(stock.to(device, dtype).eval())
    ours.set_attn_implementation(register_with_transformers())
    ids = torch.randint(3, 99, (2, 40), device=device)
    padding = torch.ones_like(ids)
    padding[1, :23] = 0
    return ours, stock, ids, padding


def assert_near(ours, stock):
    assert (ours - stock).float().norm() < 0.01 * stock.float().norm()


@torch.no_grad()
def test_logits_with_padding_on_either_side_and_with_packed_sequences(device):
    ours, stock, ids, padding = models(device)
    for mask in (torch.ones_like(ids), padding, padding.flip(1)):
        assert_near(*(it(ids, attention_mask=mask).logits[mask == 1] for it in (ours, stock)))
    positions = (torch.arange(40, device=device) % 17).expand(2, 40)
    assert_near(*(it(ids, position_ids=positions, use_cache=False).logits for it in (ours, stock)))
    offsets = torch.tensor([0, 17, 34, 40], dtype=torch.int32, device=device)
    flat = ours(ids[:1], position_ids=positions[:1], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    assert_near(flat.logits[:, 17:34], stock(ids[:1, 17:34]).logits)


@pytest.mark.parametrize(
    ("kind", "changes", "cache"),
    [
        ("Llama", {}, "dynamic"),
        ("Llama", {}, "static"),
        ("Gemma2", {"sliding_window": 9, "attn_logit_softcapping": 0.5}, "dynamic"),
    ],
)
def test_it_generates_the_same_tokens(device, kind, changes, cache):
    ours, stock, ids, padding = models(device, kind, **changes)
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    for mask in (padding, torch.ones_like(ids)):
        one, other = (it.generate(ids, attention_mask=mask, **options) for it in (ours, stock))
        assert torch.equal(one.sequences, other.sequences)
        assert_near(torch.stack(one.logits), torch.stack(other.logits))


def test_a_training_step_under_autocast_gives_the_same_gradients(device):
    ours, stock, ids, padding = models(device, dtype=torch.float32)
    labels = ids.where(padding.roll(1, 1) * padding == 1, -100)
    for model in (ours, stock):
        with torch.autocast(device, torch.float16):
            loss = model.train()(ids, attention_mask=padding, labels=labels).loss
        loss.backward()
    for one, other in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_near(one.grad, other.grad)


def test_what_cannot_be_expressed_is_refused():
    ours, _, ids, padding = models("cpu", attention_dropout=0.1)
    padding[1, 30] = 0
    for mask, message in [
        (padding, "have a gap"),
        (torch.randn(2, 1, 40, 40).half(), "adds a bias"),
        (torch.ones(2, 4, 40, 40, dtype=torch.bool), "for all heads"),
        (torch.ones(2, 1, 40, 40, dtype=torch.bool).triu(), "not made of padding"),
    ]:
        with pytest.raises(tp.Error, match=message):
            ours(ids, attention_mask=mask)
    with pytest.raises(tp.Error, match="cannot do dropout"):
        ours.train()(ids)


def mask_of(queries, keys, causal=False, window=None, key_range=None, cu_seqlens=None):
    query, key = torch.arange(queries)[:, None], torch.arange(keys)
    if cu_seqlens is None:
        start, end = key_range.T[:, :, None, None]
    else:
        owner = torch.bucketize(torch.arange(2 * keys), cu_seqlens, right=True).view(2, -1, 1)
        start, end = cu_seqlens[owner - 1] % keys, keys
    behind = query + end - queries - key
    is_near = (behind >= 0) & (behind < (window or keys)) | (not causal)
    return (key >= start) & (key < end) & is_near


def test_a_mask_is_either_expressed_or_refused():
    draw, accepted = random.Random(0), 0
    for _ in range(1500):
        queries, keys = draw.choice([(1, 6), (3, 6), (5, 5)])
        ranges = torch.tensor([sorted(draw.choices(range(keys + 1), k=2)) for _ in "ab"])
        causal, window = draw.choice([(False, None), (True, None), (True, draw.randint(1, 4))])
        mask = mask_of(queries, keys, causal, window, ranges)
        changes = draw.randint(0, 2)
        for _ in range(changes):
            mask.view(-1)[draw.randrange(mask.numel())] ^= True
        try:
            found = mask_of(queries, keys, **options_for(mask[:, None], 2, queries, keys))
        except tp.Error:
            assert changes
            continue
        accepted += bool(changes)
        is_seen = mask.any(1, keepdim=True)  # right padding may see itself, and no one else does
        assert torch.equal(found & is_seen, mask)
    assert accepted > 100


def test_a_mask_that_is_refilled_unseen_is_read_again_in_the_next_pass():
    mask = torch.ones(1, 1, 1, 6, dtype=torch.bool)
    for start in (1, 4):
        mask.numpy()[..., :start] = False
        first, second = (options_for(mask, 1, 1, 6, layer) for layer in range(2))
        assert (first["key_range"].tolist(), second is first) == ([[start, 6]], True)
