"""The fixed synonym map for COCO's categories. A change here raises the version of both text rules."""

from audit.tasks.words import find_phrase, split_words

# Names that stand for each other -> narrower names, which count for the category but not the reverse.
_CATEGORIES = {
    "person, human, human being": (
        "man, woman, boy, girl, child, kid, baby, guy, lady, pedestrian, gentleman, toddler, teenager, crowd, cyclist,"
        " motorcyclist, biker, rider, skier, snowboarder, skateboarder, surfer, swimmer, hiker, jogger, worker, farmer,"
        " soldier, policeman, officer, firefighter, fisherman, chef, tourist, spectator, passerby, passenger, player,"
        " adult, teen, couple"
    ),
    "bicycle, bike": "",
    "car, automobile": "sedan, suv, taxi, hatchback, minivan, jeep",
    "motorcycle, motorbike, motor bike, motor cycle": "moped, scooter",
    "airplane, aeroplane, plane, air plane, aircraft": "jet, airliner, jetliner, biplane",
    "bus": "minibus",
    "train": "locomotive, tram",
    "truck, lorry": "pickup, firetruck",
    "boat": "ship, sailboat, yacht, canoe, kayak, ferry",
    "traffic light, traffic signal, stoplight, stop light": "",
    "fire hydrant, hydrant": "",
    "stop sign": "",
    "parking meter": "",
    "bird": "pigeon, seagull, gull, duck, goose, parrot, owl, eagle, sparrow, swan",
    "cat": "kitten, kitty",
    "dog": "puppy, pup",
    "horse": "pony, foal, stallion, mare",
    "sheep": "lamb, ewe",
    "cow, cattle": "bull, ox",
    "bear": "grizzly",
    "backpack, rucksack, knapsack": "",
    "umbrella, parasol": "",
    "handbag, purse": "",
    "tie, necktie": "",
    "suitcase, luggage": "",
    "sports ball, ball": "",
    "baseball bat": "",
    "baseball glove": "",
    "skateboard, skate board": "",
    "snowboard, snow board": "",
    "surfboard, surf board": "",
    "tennis racket, tennis racquet, racket, racquet": "",
    "wine glass, wineglass": "",
    "cup": "mug, teacup",
    "sandwich": "burger, hamburger, cheeseburger",
    "hot dog, hotdog": "",
    "donut, doughnut": "",
    "cake": "cupcake, cheesecake",
    "chair": "armchair",
    "couch, sofa, settee": "loveseat",
    "potted plant, houseplant, house plant": "",
    "dining table, table": "",
    "toilet, lavatory": "",
    "tv, television": "",
    "laptop, notebook computer": "",
    "remote, remote control": "",
    "cell phone, cellphone, mobile phone, phone": "smartphone",
    "microwave, microwave oven": "",
    "refrigerator, fridge": "",
    "teddy bear, teddybear, teddy": "",
    "hair drier, hair dryer, hairdryer, blow dryer": "",
    "toothbrush, tooth brush": "",
}


def _phrases(names: str) -> list[list[str]]:
    return [split_words(name) for name in names.split(", ") if name]


def names_for(target: list[str]) -> tuple[list[list[str]], list[list[str]]]:
    """The target with its synonyms, and the narrower names that count for it."""
    for names, narrower in _CATEGORIES.items():
        if any(len(name) == len(target) and find_phrase(name, target) for name in _phrases(names)):
            return _phrases(names), _phrases(narrower)
    return [target], []


def category_words() -> set[str]:
    """The first word of each category's names."""
    return {name[0] for names in _CATEGORIES for name in _phrases(names)} | {"giraffe", "elephant", "zebra"}


def compound_names() -> list[list[str]]:
    """Category names of several words, such as "hot dog"."""
    return [name for names in _CATEGORIES for name in _phrases(names) if len(name) > 1]
