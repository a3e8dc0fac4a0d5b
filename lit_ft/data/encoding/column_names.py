"""The column names under which data sets commonly hold the same thing. If a row has several, the first is read."""

DIALOGUE_COLUMNS = ("messages", "conversations", "contents")
PROMPT_COLUMNS = ("prompt", "question", "input")
ANSWER_COLUMNS = ("completion", "answer", "output", "response")
CHOSEN_COLUMNS = ("chosen", "preferred_output", "chosen_response")
REJECTED_COLUMNS = ("rejected", "non_preferred_output", "rejected_response")
