"""64 model-written prompts: translation, summaries and questions."""

_SENTENCES = [
    "The library closes early on Saturdays, so please return the books before noon.",
    "After three dry summers the farmers began to plant olives instead of wheat.",
    "She repaired the old clock with parts that she had found at a market.",
    "If the ferry is cancelled, we will have to spend another night on the island.",
    "The committee could not agree on who should pay for the new roof.",
    "Most of the students had never seen snow before they came to the mountains.",
    "Please keep your ticket until you have left the station.",
    "The museum bought the painting for far less than it is worth today.",
    "He cooks for twelve people every Sunday and never uses a recipe.",
    "A small mistake in the contract delayed the project by almost a year.",
]
_PASSAGES = [
    "Volunteers counted more than four thousand herons along the estuary this winter, twice as many as ten years ago. "
    "Biologists credit cleaner water and a ban on night fishing, but warn that a planned marina would cover the mud "
    "flats where most of the birds feed. The council will vote on the marina in May.",
    "The bakery on Mill Lane will close next month after sixty years. Its owner said that the price of flour and "
    "electricity had doubled, and that none of her children wanted to take over. Customers have started a collection "
    "in the hope of running the shop as a cooperative.",
    "A software fault stopped all trains in the north of the country for five hours on Wednesday. The operator said "
    "that an update to its signalling system had been installed without the usual tests. Passengers will get a full "
    "refund, and the transport ministry has opened an inquiry.",
    "Researchers have found that children who walk to school concentrate better in morning lessons than those who are "
    "driven. The study followed nine hundred pupils for two years. The effect was strongest among the youngest, and "
    "had faded by lunchtime.",
    "The city's orchestra has appointed its first new conductor in two decades. She is thirty-one, began as a cellist, "
    "and plans to give free concerts in parks and factories. Ticket sales have fallen for six years in a row, and the "
    "board hopes that she will attract a younger audience.",
    "Heavy rain caused a landslide on the coast road overnight, cutting off three villages. Nobody was hurt. Food and "
    "medicine are being brought in by boat, and engineers expect to open a single lane within a week if the weather "
    "stays dry.",
]
_QUESTIONS = [
    "Why does bread go stale faster in a refrigerator?",
    "What should I pack for a week of walking in the hills?",
    "How do bees tell each other where to find flowers?",
    "A train travels 60 miles in 90 minutes. How fast is it going?",
    "Why is it colder at the top of a mountain?",
    "Can a fish live in both fresh water and salt water?",
    "Ann has 14 apples and gives half of them to Ben. How many does she keep?",
    "What is the difference between weather and climate?",
]

PROMPTS = [
    *(f"translate English to {language}: {s}" for language in ("German", "French", "Romanian") for s in _SENTENCES),
    *(f"{task}: {p}" for task in ("summarize", "Write a headline", "Ask a question about this") for p in _PASSAGES),
    *(f"{task} {q}" for task in ("Answer step by step.", "Explain to a child:") for q in _QUESTIONS),
]
