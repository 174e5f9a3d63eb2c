"""Boxes in pixels, with a file for each image: Pascal VOC's XML, and the text of Caltech and KAIST."""

from xml.etree import ElementTree

from audit.data.boxes import Annotated, Annotation

BBGT = "% bbGt"


def read_voc(content: bytes) -> Annotation | None:
    """None for XML of another kind. Raises `ValueError`."""
    try:
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"it is not XML: {error}") from error
    if root.tag != "annotation":
        return None
    width, height = (float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
    return Annotation.of(map(_object, root.findall("object")), width, height)


def _object(element: ElementTree.Element) -> Annotated:
    label = (element.findtext("name") or "").strip()
    for shape in element.findall("bndbox") + element.findall("robndbox") + element.findall("polygon"):
        given = {each.tag: float((each.text or "").replace(",", ".")) for each in shape if not len(each)}
        match given:
            case {"xmin": left, "ymin": top, "xmax": right, "ymax": bottom}:
                return Annotated.around(label, (left, top, right, bottom))
            case {"x": left, "y": top, "w": width, "h": height}:
                return Annotated(label, left, top, width, height)
            case {"cx": x, "cy": y, "w": width, "h": height, "angle": angle}:
                return Annotated.around_turned(label, x, y, width, height, angle)
            case {"x1": _, "y1": _}:
                points = range(1, len(given) // 2 + 1)
                return Annotated.around(label, [given[f"{axis}{n}"] for n in points for axis in "xy"])
    raise ValueError(f"the object {label!r} has no <bndbox> with xmin, ymin, xmax and ymax")


def read_bbgt(text: str) -> Annotation:
    """After the first line, each has a name, left, top, width and height. Raises `ValueError`."""
    rows = [line.split() for line in text.splitlines()[1:] if line.strip()]
    if any(len(row) < 5 for row in rows):
        raise ValueError("a line lacks a name or one of four numbers")
    return Annotation.of((Annotated(row[0], *map(float, row[1:5])) for row in rows), None, None)
