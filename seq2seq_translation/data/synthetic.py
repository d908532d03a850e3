"""Synthetic English→Hinglish pairs from a small model-written grammar."""

import random
import re

from .readers import Pair

# "English|Hinglish". A {slot} is filled with the same choice on both sides.
GRAMMAR = {
    "request": [
        "set an alarm for {time}|{time} ke liye alarm set karo",
        "cancel my alarm for {time} {day}|{day} {time} ka mera alarm cancel karo",
        "remind me to {task} {day}|mujhe {day} {task} ki yaad dilao",
        "remind {name} to {task} at {time}|{name} ko {time} {task} ki yaad dilao",
        "call {name}|{name} ko call karo",
        "tell {name} that {news}|{name} ko batao ki {news}",
        "will it {weather} in {city} {day}|kya {day} {city} mein {weather}",
        "how far is {city} from {town}|{town} se {city} kitna door hai",
        "play songs by {name}|{name} ke gaane bajao",
    ],
    "time": ["{hour} am|subah {hour} baje", "{hour} pm|shaam {hour} baje", "noon|dopahar"],
    "hour": [f"{hour}|{hour}" for hour in range(4, 12)],
    "day": ["today|aaj", "tomorrow|kal", "on monday|somvaar ko", "next week|agle hafte"],
    "task": [
        "buy {thing}|{thing} kharidne",
        "bring {thing}|{thing} laane",
        "meet {friend}|{friend} se milne",
        "pay the rent|kiraya bharne",
    ],
    "thing": ["milk|doodh", "rice|chawal", "medicine|dawai", "books|kitaabein", "tea|chai"],
    "news": [
        "i am late|main late hoon",
        "dinner is ready|khana taiyaar hai",
        "we need {thing}|humein {thing} chahiye",
        "i will reach {town} {day}|main {day} {town} pahunchunga",
    ],
    "weather": ["rain|baarish hogi", "be hot|garmi hogi", "be cold|thand hogi"],
    "city": [f"{city}|{city}" for city in ("delhi", "mumbai", "pune", "jaipur", "kochi")],
    "town": [f"{town}|{town}" for town in ("agra", "shimla", "indore", "patna", "surat")],
}
SENTENCES = ["{request}|{request}", "please {request}|please {request}"]
SYLLABLES = [consonant + vowel for consonant in "dkmnprstv" for vowel in "aiu"]
SIZES = {"train": 1600, "validation": 200, "test": 200}


def synthetic_splits() -> dict[str, list[Pair]]:
    """The same pairs every time. No English sentence comes twice, so none is in two splits."""
    rng, pairs = random.Random(0), dict[str, str]()
    while len(pairs) < sum(SIZES.values()):
        source, target = _expand(rng.choice(SENTENCES), rng)
        if rng.random() < 0.25:
            more = _expand("{request}|{request}", rng)
            source, target = f"{source} and {more[0]}", f"{target} aur {more[1]}"
        pairs[source] = target
    shuffled = rng.sample(list(pairs.items()), len(pairs))
    return {split: [shuffled.pop() for _ in range(size)] for split, size in SIZES.items()}


def _expand(rule: str, rng: random.Random) -> Pair:
    source, target = rule.split("|")
    for slot in re.findall(r"{(\w+)}", source):
        if slot in GRAMMAR:
            english, hinglish = _expand(rng.choice(GRAMMAR[slot]), rng)
        else:  # a made-up name, which the model has to copy
            english = hinglish = "".join(rng.choices(SYLLABLES, k=3))
        source = source.replace(f"{{{slot}}}", english)
        target = target.replace(f"{{{slot}}}", hinglish)
    return source, target
