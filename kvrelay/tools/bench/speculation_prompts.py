"""The prompts on which the speculation suite measures acceptance. They were written for it, by a model."""

_CODE = '''def total_price(items, discount):
    """Returns the price of all items, after the discount."""
    total = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("quantity must not be negative")
        total += item.price * item.quantity
    if discount > 0:
        total = total * (1 - discount)
    return round(total, 2)
'''
_LETTER = (
    "Dear Ms Okafor, thank you for you're order of three oak bookshelves, which we recieved on the ninth of "
    "March. The shelves will leave our workshop in Leeds on Friday, and should arive at your address within "
    "five working days. If nobody is at home, the driver will leave a card with a telephone number, so that "
    "you can choose another day for the delivery."
)
_REPORT = (
    "The council met on Tuesday evening. The new library on Harbour Street will open in the first week of "
    "September. Several residents complained about the noise from the building site. The swimming pool on "
    "Mill Lane will close for repairs for the whole of October. The mayor thanked the volunteers who cleaned "
    "the beach. The bus to the railway station will run every ten minutes from the start of January."
)

PROMPTS = {
    "chat": (
        "Explain why the sky is blue, for a child of ten.",
        "What should I think about when I choose a bicycle for riding to work?",
        "Write a Python function that checks whether a number is prime, and explain it.",
    ),
    "editing": (
        f"Rename the variable total to amount in this function, and give the whole function.\n\n{_CODE}",
        f"Correct the spelling in this letter, and give the whole letter.\n\n{_LETTER}",
        f"Copy out, word for word, every sentence of this report that names a month.\n\n{_REPORT}",
    ),
}
