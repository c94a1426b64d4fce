"""The first loss of a classifier, against the ln C of a model that knows nothing."""

import math

from trainkit.analysis import cures
from trainkit.analysis.operations import BINARY, CLASSIFYING
from trainkit.findings import POOR_FIT, WEAK_GRADIENT, Code, check
from trainkit.preflight import Lab, Note, Results

_CONFIDENTLY_WRONG = 10.0  # nats above ln C: the right class gets e^-10 of its fair share


FIRST_LOSS_TOO_HIGH = Code(
    "first-loss-too-high",
    severity="warning",
    stage="verify_step",
    means="a classifier starts out confidently wrong, because its logits are far too large.",
    measured="with C classes, the first loss is over ln C + 10 and over 2 ln C. Losses with class weights, and logits "
    "made of normalised vectors, are left out, as are phases.",
    fix="give the output layer, or the embedding tied to it, smaller initial weights, or normalise what reaches it.",
    limits="a trained model may be confidently wrong on new labels, and recover.",
    symptoms=(*POOR_FIT, *WEAK_GRADIENT, "exploding-gradient"),
    cure=cures.reinitialise,
    stands_alone=True,
)


@check("verify_step")
def check_first_loss(lab: Lab) -> Results:
    """A first loss far below ln C is fine, since the model may be pretrained."""
    term = lab.first.main
    if term is None or term.name not in CLASSIFYING | BINARY or len(term.op.inputs) > 2:  # weights rescale it
        return
    if lab.phase_name:
        yield Note("first loss skipped, as another phase may drive it up")
        return
    classes = 2 if term.name in BINARY else term.classes
    expected, layer = math.log(classes), term.predictor.nearest_layer()
    limit = expected + max(_CONFIDENTLY_WRONG, expected)
    if not term.mean > limit or layer is None:
        return
    # Margin and contrastive losses scale cosines up on purpose, so look for a norm among the last operations.
    if any(op.name in ("normalize", "norm", "vector_norm") for op in term.predictor.ancestors()[:32]):
        return
    weight = next(w for w in layer.weights if w.ndim > 1)
    names = [name for name, p in lab.model.named_parameters(remove_duplicate=False) if p is weight]
    modules = [name.rpartition(".")[0] or name for name in names]
    scale, usual = weight.detach().float().std().item(), 1 / math.sqrt(weight[0].numel())
    if scale < 3 * usual:  # the output layer's own weights are of an ordinary size
        cause, hint = ("What reaches the output layer is too large", "Normalise it, or scale the earlier weights down.")
    elif len(modules) > 1:
        cause = f"The output layer {modules[-1]} shares the weights of {modules[0]}, whose initial scale is {scale:.2g}"
        hint = f"Initialise the shared weights with a standard deviation of about {usual / 3:.1g}."
    else:
        cause = f"The output layer's initial weights have scale {scale:.2g}"
        hint = f"Initialise them with a standard deviation of about {usual / 3:.1g}."
    yield FIRST_LOSS_TOO_HIGH.finding(
        f"{cause}, so the initial logits are far too large: the first loss is {term.mean:.3g}, where a model "
        f"that knows nothing gets ln {classes} = {expected:.2f}.",
        [*modules, *layer.place.where()],
        evidence={"first loss": term.mean, "limit": limit, "largest logit": term.prediction.abs().max().item()},
        help=hint,
    )
