"""The packed decoder's backward pass, to the inputs only. Its forward is the pass that ran the base."""

import torch
from torch import Tensor

from flashgcg.engine.decoder import Decoder, divide_by
from flashgcg.engine.passes import BackwardPass, Gradients, Sensitivities
from flashgcg.engine.projections import project_backward
from flashgcg.engine.tokens import Loss
from flashgcg.flops.counting import divide, watched
from flashgcg.ops.operands import Sensitivity, Turn


def through_head(
    decoder: Decoder, states: Tensor, logits: Tensor, target: Tensor, loss: Loss | None
) -> Tensor:
    """The loss's gradient to the final states [T, d], whose logits are `logits` [T, V]."""
    if loss is None:
        gradient = logits.softmax(1)
        gradient.scatter_(1, target[:, None], gradient.gather(1, target[:, None]) - 1).div_(len(target))
    else:
        with watched(), torch.enable_grad():
            leaf = logits.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(loss(leaf[None].clone(), target).mean(), leaf)
    if cap := decoder.architecture.final_softcap:
        gradient = gradient * (1 - (logits / cap).square())
    gradient = gradient.to(states.dtype).contiguous()
    return project_backward(decoder.ops, [gradient], states, decoder.architecture.head)


def run_backward(decoder: Decoder, work: BackwardPass) -> Gradients:
    """`work` has all the rows of its trace."""
    model, ops, forward, trace = decoder.architecture, decoder.ops, work.forward, work.trace.trace
    plan = forward.plan
    table_rows = plan.positions if forward.table_rows is None else forward.table_rows
    total = torch.zeros_like(trace.final_residual)  # the gradient to the residual
    gradient, residual, norm = work.to_states, trace.final_residual, model.final_norm
    sensitivities = []
    divide(plan.sizes)
    for number in reversed(range(len(model.layers))):
        layer, kept = model.layers[number], trace.layers[number]
        gradient = ops.add_norm_backward(total, gradient, residual, norm, kept.mlp_update, layer.down_norm)
        gradient = project_backward(ops, [gradient], kept.down_input, layer.down)
        to_both = ops.gated_activation_backward(gradient, kept.gate, kept.up, model.activation)
        gradient = project_backward(ops, to_both, kept.mlp_input, layer.gate, layer.up)

        gradient = ops.add_norm_backward(
            total, gradient, kept.mlp_residual, layer.mlp_norm, kept.attention_update, layer.output_norm
        )
        gradient = project_backward(ops, [gradient], kept.output_input, layer.output)
        divide_by(plan.sizes, plan.backward_products, layer.attention.window)
        to_queries, to_cache, statistics = ops.attention_backward(
            gradient, kept.queries, forward.shared.layer(number), plan, layer.attention
        )
        divide(plan.sizes)
        sensitivities.append(Sensitivity(kept.queries, gradient, statistics))
        turn = Turn(table_rows, forward.rotations[layer.rotation], layer.attention.head_size)
        ops.rotary_backward(to_queries, kept.unnormed_queries, turn, layer.query_norm)
        ops.rotary_backward(to_cache.keys, kept.unnormed_keys, turn, layer.key_norm)
        inputs = layer.query, layer.key, layer.value
        gradient = project_backward(ops, [to_queries, *to_cache], kept.attention_input, *inputs)
        residual, norm = kept.attention_residual, layer.attention_norm
    to_embeddings = ops.add_norm_backward(total, gradient, residual, norm, None, None)
    return Gradients(to_embeddings, Sensitivities.of(sensitivities[::-1]))
