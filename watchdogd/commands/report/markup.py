"""HTML and SVG as a tree. The serialiser escapes every string, so there is no way to pass raw markup."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from watchdogd.base.text import printable


def tag(name: str, style: str = "", /, *children: Element | str | None, **attributes: object) -> Element:
    """`style` is the class. An underscore in an attribute's name stands for a hyphen."""
    element = Element(name, {key.replace("_", "-"): printable(str(value)) for key, value in attributes.items()})
    if style:
        element.set("class", printable(style))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child, keep="\n\t")
        elif child:
            element.text = (element.text or "") + printable(child, keep="\n\t")
    return element


def document(root: Element) -> str:
    return f"<!DOCTYPE html>\n{ElementTree.tostring(root, encoding='unicode', method='html')}\n"
