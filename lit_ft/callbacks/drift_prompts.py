"""The general prompts on which drift is measured."""

PROMPTS = (
    ("Give me three tips for sleeping better.", "Here are three tips for sleeping better:"),
    ("Why is the sky blue?", "The sky looks blue because"),
    ("Write a Python function that reverses a string.", "def reverse(text):\n"),
    ("Write a short poem about autumn.", "A poem about autumn\n\n"),
    (
        "A shirt costs $20 and is 15% off. What do I pay?",
        "Problem: A shirt costs $20 and is 15% off. What do I pay?\nSolution:",
    ),
    ("Draft a polite email that moves a meeting to Friday.", "Dear colleagues,\n\nI am writing to"),
    ("What caused the fall of the Roman Empire?", "The fall of the Roman Empire was"),
    ("¿Cómo se prepara una tortilla de patatas?", "Para preparar una tortilla de patatas,"),
    ("请解释什么是光合作用。", "光合作用是"),
    ("I feel nervous about tomorrow's interview. Any advice?", "When she opened the door, she"),
)
"""Pairs of a question for a chat model, and a beginning for a base model. They define `val/drift`, and never change."""

SHORT_QUESTIONS = (
    "Think of a name for my new kitten.",
    "Which planet is the largest?",
    "Thanks, that was useful!",
    "How long should I boil an egg?",
    "Say 'good night' in Italian.",
    "Is a tomato a fruit?",
    "Tell me a joke.",
    "What is 12 times 7?",
    "My bike has a flat tyre.",
    "Pick a book for a long flight.",
    "Who wrote Pride and Prejudice?",
    "Define the word 'ephemeral'.",
    "Any ideas for a rainy Sunday?",
    "Fix the grammar: She don't like tea.",
    "Quelle est la capitale du Canada ?",
    "東京でおすすめの場所は？",
)
"""A chat model is also asked these, by themselves and after a turn of the task. A task's manner spreads to short
questions first."""
