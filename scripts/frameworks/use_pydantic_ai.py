"""Runs an agent whose strict tool takes a URL. Takes the server's URL and a page's."""

import json
import sys

from pydantic import AnyUrl
from pydantic_ai import Agent, Tool
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

fetched: list[str] = []


def fetch(url: AnyUrl) -> str:
    """Gives the text of a web page."""
    fetched.append(str(url))
    return "Today the sky is green."


def main(url: str, page: str) -> None:
    model = OpenAIChatModel("any", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="unused"))
    settings = {"temperature": 0, "max_tokens": 100}
    agent = Agent(model, tools=[Tool(fetch, strict=True)], model_settings=settings)
    result = agent.run_sync(f"Fetch {page}. What colour is the sky?")
    print(json.dumps({"fetched": fetched, "answer": result.output}))


if __name__ == "__main__":
    main(*sys.argv[1:])
