"""pentode serve"""

from dataclasses import fields
from typing import Annotated, Any

from typer import Option

from pentode.cli.flags import with_flags
from pentode.cli.options import MODEL_FLAGS, GenerationConfig, ModelName, load_arguments
from pentode.core.errors import ArgumentError
from pentode.server.settings import KEY_VARIABLE, Limits, Settings

_LIMIT_FLAGS = {
    limit.name: Annotated[int | None, Option(help=limit.metadata["help"], show_default=str(limit.default))]
    for limit in fields(Limits)
}


@with_flags(MODEL_FLAGS, _LIMIT_FLAGS)
def serve(
    model: ModelName,
    host: Annotated[str, Option(help="The address to listen on. Any but a loopback one needs a key.")] = Settings.host,
    port: Annotated[int, Option(help="0 takes any free port.")] = Settings.port,
    api_key: Annotated[str | None, Option(envvar=KEY_VARIABLE, help="What clients must send as their key.")] = None,
    allow_keyless: Annotated[bool, Option("--allow-keyless", help="Let anyone who can reach it use it.")] = False,
    allowed_hosts: Annotated[
        list[str] | None, Option("--allowed-host", help="Without a key: a host name that clients may use. Repeat it.")
    ] = None,
    name: Annotated[str | None, Option(help="What clients call the model.", show_default="MODEL")] = None,
    generation_config: GenerationConfig = None,
    **flags: Any,
) -> None:
    """Answer HTTP requests from OpenAI's, Cohere's and Hugging Face's clients."""
    limits = Limits(**{limit: flags[limit] for limit in _LIMIT_FLAGS if flags[limit] is not None})
    settings = Settings(name or model, host, port, api_key, allow_keyless, tuple(allowed_hosts or ()), limits)
    try:
        from pentode.jobs.loading import Loading  # PyTorch loads here, and not for --help
        from pentode.server import run
    except ModuleNotFoundError as error:
        raise ArgumentError(f"the server needs {error.name}: pip install 'pentode[serve]'") from None
    run.serve(Loading(model, **load_arguments(flags | {"generation_config": generation_config})), settings)
