"""Model-written prompts for `drafts.py`, by task."""

# Each has mistakes of the kinds that learners make: agreement, tense, articles, prepositions, plurals and spelling.
MISTAKES = [
    "Yesterday I go to the market with my sister and we buyed some apples for the party on Saturday evening.",
    "She don't like to travel by train because it is often late and the tickets is very expensive in summer.",
    "There is many reasons why young people wants to leave their villages and look for work in the big cities.",
    "He have been working at this company since five years, but he never got a promotion from his manager.",
    "The informations that you sent me last week was very usefull, and I have shared them with the whole team.",
    "If I would have more time, I would learn to play piano and spend more weekends with my grandparents.",
    "My brother is more taller than me, although he is three years younger and never eat any vegetables.",
    "We was waiting at the station for two hours before somebody tell us that the last train had been cancelled.",
    "I am agree with the author that technology have changed the way we communicate with our friends and family.",
    "Each of the students have to finish their project until Friday, or they will loose ten percent of the grade.",
    "The childrens were playing in the garden when it start to rain, so their mother called them into the house.",
    "I look forward to hear from you soon, and please let me know if you need any further informations about my "
    "application.",
    "Many peoples thinks that learning a foreign language is difficult, but it become easier when you practice "
    "every day.",
    "Last year the government builded a new hospital in our town, which have helped a lot of old people who lives "
    "nearby.",
    "Me and my friend goed to the cinema last night, but the film was so bored that we leaved before the end.",
    "Our teacher gave us a advice to read more books, because reading help us to write better essays in the exams.",
]
SENTENCES = [
    "The committee postponed its decision until the engineers had finished inspecting the old railway bridge.",
    "Heavy rain flooded several streets in the city centre on Monday, and many shops were forced to close early.",
    "Researchers have found that people who sleep less than six hours a night are more likely to catch a cold.",
    "The museum will open a new wing next spring to display its growing collection of modern sculpture.",
    "Although the team played well in the first half, it lost the match after two late goals by the visitors.",
    "Customers who bought the faulty heater can return it to any of our stores and receive a full refund.",
    "The company announced that it would hire three hundred workers at its new factory near the harbour.",
    "Because the road through the mountains is closed in winter, supplies have to be brought in by helicopter.",
    "She spent most of her childhood on a small farm, where she learned to ride horses and repair machines.",
    "The new law requires restaurants to list the ingredients of every dish that appears on their menus.",
    "Scientists are still trying to understand why some birds travel thousands of miles every autumn.",
    "Please switch off your mobile phone before the performance begins, and do not take any photographs.",
]
ARTICLES = [
    "The city council voted on Tuesday to close the old town to private cars from next June. The plan, which passed "
    "by nine votes to four, will turn twelve streets into walking zones and add two electric bus lines. Shop owners "
    "have warned that they could lose customers who drive in from nearby villages. The mayor said that similar schemes "
    "elsewhere had raised sales within two years, and promised free parking at the edge of the centre.",
    "A team of marine biologists has discovered a coral reef more than five hundred metres long off the northern "
    "coast. The reef lies in deep, cold water and appears to be untouched by the bleaching that has damaged shallow "
    "reefs in the region. The researchers used a remote submarine to film it over three weeks. They are now asking the "
    "government to ban trawling in the area before the fishing season begins.",
    "The national railway company reported a loss of 240 million euros for last year, blaming higher energy prices "
    "and a long strike by drivers. Passenger numbers rose by six percent, but freight fell sharply. The chief "
    "executive said that ticket prices would go up by four percent in January and that some night trains would be "
    "withdrawn. Unions called the plan short-sighted and threatened further action.",
    "Firefighters worked through the night to control a blaze at a furniture warehouse on the edge of Millbrook. "
    "About two hundred residents were moved to a nearby school as smoke drifted over their homes. Nobody was injured, "
    "but the building was destroyed. Police said that the fire appeared to have started in a room where batteries were "
    "being charged, and that they were not treating it as suspicious.",
    "A study of forty thousand adults suggests that a brisk walk of twenty minutes a day lowers the risk of heart "
    "disease by almost a quarter. The volunteers wore activity trackers for a week and were followed for eight years. "
    "The benefit was greatest among those who had been least active. The authors cautioned that the study cannot prove "
    "cause and effect, since healthier people may simply walk more.",
    "Riverside United have appointed their former captain Elena Marsh as head coach on a three-year contract. Marsh, "
    "who played more than four hundred games for the club, replaces Tom Avery, who was dismissed after six defeats in "
    "a row. She has spent the past two seasons in charge of the youth team. Her first match will be at home to the "
    "league leaders on Saturday.",
    "Farmers in the south expect their smallest olive harvest in thirty years after a second summer of drought. "
    "Reservoirs are only a fifth full, and irrigation has been rationed since May. Wholesale prices of olive oil have "
    "doubled, and some supermarkets have begun to lock bottles away. The agriculture ministry has offered cheap loans, "
    "but growers say that many small farms will not survive another dry year.",
    "The central library will reopen next month after a renovation that took three years and cost twice its original "
    "budget. Builders found that the roof beams had rotted and had to replace them all. The building now has a "
    "children's floor, a recording studio and a cafe on the terrace. Opening hours will be extended to ten in the "
    "evening, and all outstanding fines have been cancelled.",
]
# Told to "fix the grammar" or to "paraphrase", flan-t5-base mostly repeats the text, which would flatter drafts.
TASKS = {
    "grammar": ("Rewrite this sentence in correct English: {}", MISTAKES),
    "rewriting": ("Rewrite this sentence: {}", SENTENCES),
    "summaries": ("summarize: {}", ARTICLES),
    "translation": ("translate English to German: {}", SENTENCES),
}
