"""Checks of a page in a browser."""

_TOO_WIDE = "[...document.querySelectorAll('html, table')].filter(e => e.scrollWidth > e.clientWidth + 1).length"
# A chart's letters are 14 pixels high at its own size.
_SMALLEST_LETTERS = "Math.min(...[...document.images].map(image => 14 * image.width / image.naturalWidth))"


def fits_a_phone(browser, path):
    page = browser.new_page(viewport={"width": 375, "height": 800})
    page.goto(path.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    too_wide, letters = page.evaluate(_TOO_WIDE), page.evaluate(_SMALLEST_LETTERS)
    page.close()
    return not too_wide and 11 <= letters <= 14
