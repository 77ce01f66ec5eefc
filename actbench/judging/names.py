"""What the name of a column suggests, in the exports of W&B, MLflow and Optuna and in tables that people write."""

import re

_PREFIX = re.compile(r"(params|config|metrics|summary|tags)\.(.+)", re.DOTALL)
_OPTUNA_PREFIX = re.compile(r"(params|user_attrs|system_attrs|values?)_(.+)", re.DOTALL)
SETTINGS = ("params", "config")
RESULTS = ("metrics", "summary", "value", "values")


def _having(choices: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{choices})\b")


RATE = re.compile(r"(?<!min )(?<!final )(?<!end )\b(?:lr|learning ?rate)(?: init)?$")
_TUNED = _having(
    r"lr|learning ?rate|wd|weight ?decay|batch ?size|bs|optimi[sz]er|dropout|momentum|warm ?up|schedule|scheduler|init"
    r"|epochs|width|depth|hidden (?:size|dim|units)|(?:n|num) layers|label smoothing|step size"
)
SEED = _having(r"seed|random state|rng|replicate|repetition|repeat|rep")
ACTIVATION = _having(r"activation|act|nonlinearity|non linearity")
TASKS = {
    "dataset": re.compile(r"\b(?:data ?set|data|task|benchmark|corpus|env|fold)(?: name| id)?$"),
    "model": re.compile(r"\b(?:model|arch|architecture|net|network|backbone)(?: name| type| id| size)?$|name or path$"),
}
"""The names of columns that tell tasks apart, which no one would choose among, by the role that they can take."""
TEST, VALIDATION, TRAINING = map(_having, ("test|testing", "val|valid|validation|dev|eval", "train|training"))
RUN_NAMES = ("run id", "id", "number", "name", "run name")
"""The columns that may name each run, the surest first."""
START_TIMES = ("start time", "created", "created at", "datetime start", "timestamp", "number")
BOOKKEEPING = re.compile(
    r"(?:name|id|number|index|unnamed \d+|run|trial|notes?|comments?|description|user|tags|group|sweep|source \w+|)$"
    r"|(?:mlflow|wandb|slurm) "
    r"|.*\b(?:seeds?|random state|rng|uuid|uri|url|hostname|host|device|gpus?|port|pid|job|local rank|workers|commit"
    r"|github|timestamp|date|datetime|created|updated|runtime|duration|(?:start|end) time)\b"
    r"|.*\b(?:run|trial|exp|experiment|sweep|out|output|log|logging|save|work|results?|ckpt|checkpoint) ?"
    r"(?:id|name|dir|path|folder|file)$"
)
"""Columns that differ between runs and change no result."""
_LOWER = _having(r"loss|error|err|nll|ce|xent|cross entropy|perplexity|ppl|rmse|mse|mae|mape|bpb|bpc|wer|cer|fid")
_HIGHER = _having(
    r"acc\d*|accuracy|top ?\d|auc|auroc|f1|r2|recall|bleu|rouge\w?|psnr|ssim|m?iou|dice|map|reward|return"
)
_NEGATED = _having(r"neg|negative|minus")
TIMING = _having(r"epoch|step|time|seconds?|memory|throughput|flops")
_OTHER_RESULTS = _having(r"score|metric|result|value|best|final")


def split(name: str, is_optuna: bool) -> tuple[str, str]:
    """Return the prefix that a tracker put before a name, which may be empty, and the name as it was logged."""
    found = _PREFIX.fullmatch(name) or (_OPTUNA_PREFIX.fullmatch(name) if is_optuna else None)
    return (found[1], found[2]) if found else ("", name)


def words(name: str) -> str:
    """Return a name's words in lower case, so that `val/bestLoss` is `val best loss`. The patterns here match those."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name[:200]))).lower()


def is_higher_better(text: str) -> bool | None:
    """Return the direction of the metric with these words, or None if they do not say. `top1 error` is an error."""
    if _NEGATED.search(text):
        return None
    return False if _LOWER.search(text) else True if _HIGHER.search(text) else None


def is_tuned(text: str) -> bool:
    """Whether these words name something that people tune."""
    return bool(_TUNED.search(text)) and not any(pattern.search(text) for pattern in (_LOWER, _HIGHER, _OTHER_RESULTS))


def is_result(text: str) -> bool:
    """Whether these words name something that a run measured."""
    return any(pattern.search(text) for pattern in (_LOWER, _HIGHER, _OTHER_RESULTS, TIMING, TEST, VALIDATION))
