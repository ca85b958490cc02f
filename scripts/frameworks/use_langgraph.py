"""Runs `create_react_agent` with a `response_format`. Takes the server's URL and a page's."""

import json
import sys
from typing import Literal

from langchain_openai import ChatOpenAI
from langgraph.prebuilt import create_react_agent
from pydantic import BaseModel

fetched: list[str] = []


class Sky(BaseModel):
    """The colour that the page gives for the sky."""

    colour: Literal["blue", "green", "red"]


def fetch(url: str) -> str:
    """Gives the text of a web page."""
    fetched.append(url)
    return "Today the sky is green."


def main(url: str, page: str) -> None:
    model = ChatOpenAI(
        model="any", base_url=f"{url}/v1", api_key="unused", temperature=0, max_tokens=100
    )
    agent = create_react_agent(model, [fetch], response_format=Sky)
    state = agent.invoke({"messages": [("user", f"Fetch {page}. What colour is the sky?")]})
    print(json.dumps({"fetched": fetched, "answer": state["structured_response"].colour}))


if __name__ == "__main__":
    main(*sys.argv[1:])
