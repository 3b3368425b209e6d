"""HTML and SVG as a tree. The serialiser escapes every string, so there is no way to pass raw markup."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from watchdogd.base.text import printable


def tag(name: str, style: str = "", /, *children: Element | str | None, **attributes: object) -> Element:
    """Make an element whose class is `style`. An underscore in an attribute's name stands for a hyphen."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), printable(str(value)))
    if style:
        element.set("class", printable(style))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child:
            _append_text(element, printable(child, keep="\n\t"))
    return element


def _append_text(element: Element, text: str) -> None:
    """Add text at an element's end. ElementTree keeps text that follows a child as that child's tail."""
    if len(element):
        element[-1].tail = (element[-1].tail or "") + text
    else:
        element.text = (element.text or "") + text


def document(root: Element) -> str:
    return f"<!DOCTYPE html>\n{ElementTree.tostring(root, encoding='unicode', method='html')}\n"
