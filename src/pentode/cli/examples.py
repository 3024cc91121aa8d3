"""Each command's line in the list of commands, and the examples that its --help ends with."""

from collections.abc import Sequence

_FLAN, _MONOT5 = "google/flan-t5-base", "castorini/monot5-base-msmarco"
_NLLB, _MNLI = "facebook/nllb-200-distilled-600M", "facebook/bart-large-mnli"
_GERMAN = "translate English to German:"

HELP = {
    "generate": (
        "Answer texts, or the rows of a file.",
        [
            f'generate {_FLAN} "{_GERMAN} Good morning." --quant q8_0',
            f'generate {_FLAN} "Is a whale a fish?" --choices yes --choices no',
            f'generate {_FLAN} --input book.txt --template "{_GERMAN} {{}}" --split sentences',
            "generate facebook/bart-large-cnn --input articles.csv --max-input-tokens 1024",
            f'generate {_NLLB} "Good morning." --source-lang eng_Latn --target-lang deu_Latn',
        ],
    ),
    "score": ("Give the log-probability of answers.", [f'score {_FLAN} "Is a whale a fish?" --target yes --target no']),
    "rank": (
        "Order documents by their relevance to a query.",
        [
            f'rank {_MONOT5} --query "capital of France" "Paris is in France." "Rye is a grain."',
            f"rank {_MONOT5} --input pairs.csv --output scores.csv --column document --max-input-tokens 512",
        ],
    ),
    "classify": (
        "Choose a label for each text.",
        [
            f'classify {_FLAN} "I loved it." --template "Review: {{}} Sentiment:" --label positive --label negative',
            f'classify {_MNLI} "The striker scored twice." --label sport --label politics',
        ],
    ),
    "encode": (
        "Make vectors of texts.",
        [f"encode {_FLAN} --input passages.parquet --column body --output vectors.npy"],
    ),
    "serve": (
        "Answer HTTP requests from OpenAI's, Cohere's and Hugging Face's clients.",
        [f"serve {_FLAN} --quant q8_0", f"serve {_MONOT5} --port 8001 --name ranker"],
    ),
    "quantize": ("Write a quantized GGUF.", [f"quantize {_FLAN} flan.gguf --quant q4_0 --evaluate"]),
    "inspect": ("Show a model's architecture, size and cost.", [f"inspect {_FLAN}"]),
    "bench": ("Time operators or a model on this machine.", ["bench --json results.json"]),
    "doctor": ("Show the devices and the kernels that they get.", ["doctor"]),
}


def epilog(examples: Sequence[str]) -> str:
    """After the backspace, no line is wrapped."""
    return "\n".join(["\b\nExamples:", *(f"  pentode {example}" for example in examples)])
