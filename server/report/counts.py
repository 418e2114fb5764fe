"""A count, told in the terminal."""

from typing import Any

from cxrfed.common.terminal import one_line, print_table

_MOST_COLUMNS = 6


def _cell(site: dict[str, Any], label: str) -> str:
    number = site["patients"].get(label, 0)
    return f"<{site['min_patients']}" if number is None else f"{number:,}"


def print_counts(counts: dict[str, Any]) -> None:
    sites = counts["sites"]
    lines = []
    if sites:
        labels = list(
            dict.fromkeys([*counts["classes"], *(label for site in sites.values() for label in site["patients"])])
        )
        rows = []
        for name, site in sites.items():
            useful = ", ".join(label for label, names in counts["could_teach"].items() if name in names)
            role = "(test only)" if site["evaluate_only"] else useful or "nothing: too few patients, or only one class"
            rows.append([name, *(_cell(site, label) for label in labels), role])
        table = [["patients at", *labels, "could contribute to"], *rows]
        # Many findings read better as rows, and the lines below say who could contribute.
        header, *body = list(zip(*table))[:-1] if len(labels) > _MOST_COLUMNS else table
        print_table(header, map(list, body))
        for title, names in counts["distinctions"].items():
            line = f"{title}: could be learnt from {', '.join(names) or 'none of these sites'}."
            if len(names) == 1:
                line += " Secure aggregation needs a second site."
            lines.append(line)
    offered = {name: site["datasets"] for name, site in sites.items() if site.get("datasets")}
    lines += [f"{name} offers the data sets {', '.join(names)}." for name, names in offered.items()]
    lines += [f"{name} was not counted: {why}." for name, why in counts["uncounted"].items()]
    for line in lines:
        print(one_line(line))
