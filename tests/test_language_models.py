"""Token ids, keyword inputs and model-computed losses match manual double backpropagation."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

import ineq
from tests.language_models import MODELS, build_model, make_batch
from tests.oracle import assert_close
from tests.penalty_reference import assert_value_and_gradients_close, get_trainable_parameters

parametrize_model = pytest.mark.parametrize("name", MODELS)
parametrize_lora = pytest.mark.parametrize("lora", [False, True])
# In the second, the batch size equals the token count, and some subsets have the same mean length.
parametrize_lengths = pytest.mark.parametrize("lengths", [[4, 4, 4], [3, 5, 5, 3, 4]])
# These models compute their loss in float32, as Llama does its normalisation.
RTOL = 2e-5


def get_model_loss(output):
    return output.loss


def run_with_embeddings(model, batch):
    """Return the model's output and its input embeddings, which require grad."""
    embeddings = []

    def capture_embeddings(_, __, output):
        embeddings.append(output.requires_grad_())

    with (
        model.get_input_embeddings().register_forward_hook(capture_embeddings),
        sdpa_kernel(SDPBackend.MATH),
    ):
        return model(**batch), embeddings[0]


def compute_gradient_norms_sq(value, leaves):
    gradients = torch.autograd.grad(value, leaves, create_graph=True, materialize_grads=True)
    return [g.square().sum() for g in gradients]


def compute_per_sample_losses(name, output, batch):
    """Return per-sample values whose mean is the model's loss."""
    if name == "bert":
        return F.cross_entropy(output.logits, batch["labels"], reduction="none")
    labels = batch["labels"][:, 1:]
    token_losses = F.cross_entropy(output.logits[:, :-1].mT, labels, reduction="none")
    return token_losses.sum(1) * len(labels) / (labels >= 0).sum()


@parametrize_model
@parametrize_lora
@parametrize_lengths
@pytest.mark.covering
def test_check_matches_unpadded_single_samples(name, lora, lengths):
    model, batch = build_model(name, lora), make_batch(name, lengths)
    report = ineq.check(model, batch, f=get_model_loss, at=model.get_input_embeddings())
    norms = ineq.gradient_norms(model, batch, f=get_model_loss)
    assert norms.input_grad_sq is None and report.verdict != "violated"
    names, theta = zip(*model.requires_grad_().named_parameters(), strict=True)
    for i, length in enumerate(lengths):
        sample = {
            k: v[i : i + 1, :length] if v.ndim > 1 else v[i : i + 1] for k, v in batch.items()
        }
        output, embedded = run_with_embeddings(model, sample)
        input_grad_sq, *parameter_grads_sq = (
            t.detach() for t in compute_gradient_norms_sq(output.loss, [embedded, *theta])
        )
        assert_close(report.input_grad_sq[i], input_grad_sq, RTOL)
        assert_close(report.rhs[i], sum(parameter_grads_sq), RTOL)
        for key, expected in zip(names, parameter_grads_sq, strict=True):
            assert_close(
                norms.by_parameter[key][i], expected, RTOL, 1e-12 * sum(parameter_grads_sq).item()
            )


@parametrize_model
@pytest.mark.covering(name=["bert", "gpt2"])
def test_extra_padding_and_data_loader_do_not_change_report(name):
    model, lengths = build_model(name), [2, 5, 3, 4] * 3
    options = {"f": get_model_loss, "at": model.get_input_embeddings()}
    expected = ineq.check(model, make_batch(name, lengths), **options)
    padded_batch = make_batch(name, lengths, width=8)
    samples = [{key: value[i] for key, value in padded_batch.items()} for i in range(len(lengths))]
    for x in padded_batch, DataLoader(samples, batch_size=5):
        report = ineq.check(model, x, **options)
        for field in "lhs", "rhs", "constant", "input_grad_sq":
            assert_close(getattr(report, field), getattr(expected, field), 1e-8)
    assert expected.holds == (name == "bert")


@parametrize_model
@parametrize_lora
@parametrize_lengths
@pytest.mark.parametrize("kind", ["input", "batch", "parameter"])
@pytest.mark.covering
def test_penalties_match_autograd_in_every_interface(name, lora, lengths, kind):
    model, batch, batch_size = build_model(name, lora), make_batch(name, lengths), len(lengths)
    theta, at = get_trainable_parameters(model), model.get_input_embeddings()

    def compute_expected():
        output, embedded = run_with_embeddings(model, batch)
        if kind == "parameter":
            return (
                sum(
                    sum(compute_gradient_norms_sq(value, theta))
                    for value in compute_per_sample_losses(name, output, batch)
                )
                / batch_size
            )
        input_grad_sq, *parameter_grads_sq = compute_gradient_norms_sq(
            output.loss, [embedded, *theta]
        )
        return batch_size * input_grad_sq if kind == "input" else sum(parameter_grads_sq)

    def compute_recorded_penalty(compute_loss):
        with ineq.record(model, at=at) as step:
            loss = compute_loss(model(**batch))
        return step.penalty(loss, kind=kind)

    def compute_explicit_loss(output, labels):
        return compute_per_sample_losses(name, output, {"labels": labels}).mean()

    inputs = {key: value for key, value in batch.items() if key != "labels"}
    for actual in (
        ineq.penalty(model, batch, f=get_model_loss, kind=kind, at=at if kind == "input" else None),
        ineq.penalty(model, inputs, batch["labels"], f=compute_explicit_loss, kind=kind, at=at),
        ineq.Regularized(model, get_model_loss, at=at, **{kind: 1.0})(batch) - model(**batch).loss,
        compute_recorded_penalty(get_model_loss),
        compute_recorded_penalty(lambda output: compute_per_sample_losses(name, output, batch)),
    ):
        assert_value_and_gradients_close(actual, compute_expected(), theta, RTOL)


def test_bound_penalty_at_embeddings_equals_lhs():
    model, batch = build_model("bert"), make_batch("bert", [3, 5, 4])
    options = {"f": get_model_loss, "at": "bert.embeddings"}
    expected = ineq.check(model, batch, **options).lhs
    with ineq.record(model, at="bert.embeddings") as step:
        loss = model(**batch).loss
    assert_close(step.penalty(loss, kind="bound", reduction="none").detach(), expected, RTOL)
    assert_close(
        ineq.penalty(model, batch, kind="bound", **options).detach(), expected.mean(), RTOL
    )


@pytest.mark.parametrize("measure", [ineq.check, ineq.penalty])
def test_error_for_token_ids_without_at_lists_embeddings(measure):
    with pytest.raises(ineq.IneqError, match=r"\['transformer.wte', 'transformer.wpe'\] in at="):
        measure(build_model("gpt2"), make_batch("gpt2", [3, 3]), f=get_model_loss)


def test_record_matches_autograd_with_dropout_and_checkpointing():
    model, batch = build_model("gpt2").train(), make_batch("gpt2", [3, 5, 4])
    torch.manual_seed(1)
    output, embedded = run_with_embeddings(model, {**batch, "use_cache": False})
    expected = 3 * compute_gradient_norms_sq(output.loss, [embedded])[0]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(1)
    with ineq.record(model, at="transformer.wte") as step:
        loss = model(**batch, use_cache=False).loss
    assert_value_and_gradients_close(
        step.penalty(loss), expected, get_trainable_parameters(model), RTOL
    )


def test_record_counts_samples_and_not_tokens():
    model, ids = build_model("gpt2"), make_batch("gpt2", [6] * 3)["input_ids"]
    with ineq.record(model, at="transformer.wte") as step:
        logits = model(ids).logits
    with pytest.raises(ineq.IneqError, match=r"18 values.* 3 samples"):
        step.penalty(F.cross_entropy(logits.flatten(0, 1), ids.flatten(), reduction="none"))
    with ineq.record(model, at="transformer.wpe") as step:
        loss = model(ids, labels=ids).loss
    with pytest.raises(ineq.IneqError, match="no leading batch dimension"):
        step.penalty(loss)


def test_several_sequences_per_sample_match_autograd():
    config = build_model("bert").config
    model, ids = (
        transformers.BertForMultipleChoice(config).double().eval(),
        torch.randint(11, (2, 3, 4)),
    )
    batch, at = {"input_ids": ids, "labels": torch.tensor([2, 0])}, model.get_input_embeddings()
    output, embedded = run_with_embeddings(model, batch)
    expected = (2 * torch.autograd.grad(output.loss, embedded)[0]).view(2, -1).square().sum(1)
    assert_close(ineq.check(model, batch, f=get_model_loss, at=at).input_grad_sq, expected)
    assert_close(ineq.penalty(model, batch, f=get_model_loss, at=at).detach(), expected.mean())


def test_record_runs_the_model_once():
    model, batch, calls = build_model("llama"), make_batch("llama", [3, 4]), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    with ineq.record(model, at="model.embed_tokens") as step:
        loss = model(**batch).loss
    step.penalty(loss)
    assert len(calls) == 1


def test_record_includes_returned_hidden_states():
    model, batch = build_model("bert"), make_batch("bert", [4, 4, 4, 4])

    def compute_loss(**inputs):
        output = model(**inputs, output_hidden_states=True)
        return output.loss + sum(h.sin().mean() for h in output.hidden_states), output

    with sdpa_kernel(SDPBackend.MATH):
        loss, output = compute_loss(**batch)
    expected = 4 * compute_gradient_norms_sq(loss, [output.hidden_states[0]])[0]
    with ineq.record(model, at="bert.embeddings") as step:
        loss, _ = compute_loss(**batch)
    assert_close(step.penalty(loss).detach(), expected.detach(), RTOL)


@pytest.mark.parametrize("convert", [int, torch.tensor])
def test_num_items_in_batch_is_accepted_as_int_or_tensor(convert):
    model, batch = build_model("gpt2"), make_batch("gpt2", [3, 5, 4])
    output, embedded = run_with_embeddings(model, batch)
    shared = {"num_items_in_batch": convert(9)}
    actual = ineq.penalty(model, batch, f=get_model_loss, at="transformer.wte", shared=shared)
    assert_close(
        actual.detach(), 3 * compute_gradient_norms_sq(output.loss, [embedded])[0].detach(), RTOL
    )
