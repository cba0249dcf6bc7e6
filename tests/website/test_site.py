"""The built site, read as files."""

import functools
import json
import re
from urllib.parse import unquote, urlsplit

import pytest

import gradbook as gb
from site_tools import ROOT, built_site, need_modules, need_program, page_paths, run

need_modules("bs4")
from bs4 import BeautifulSoup  # noqa: E402

LESSONS = sorted(ROOT.glob("lessons/*.ipynb"))
RAW = re.compile(r"\$|\\[(\[a-z]|\.(md|ipynb)[)#]|\]\[gradbook|\*\*\w|\|-")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return built_site(tmp_path_factory.getbasetemp())


@functools.cache
def read(file):
    return file.read_text(encoding="utf-8")


@functools.cache
def article_of(file):
    """Without its spans and the insides of formulas and pictures, which are most of it and slow to parse."""
    text = re.search(r"<article.*</article>", read(file), re.DOTALL)[0]
    text = re.sub(r"<(svg|math)\b.*?</\1>", r"<\1></\1>", text, flags=re.DOTALL)
    return BeautifulSoup(re.sub(r"</?span\b[^>]*>", "", text), "html.parser")


@functools.cache
def anchors(file):
    return set(re.findall(r'\bid="([^"]+)"', read(file)))


def test_every_link_leads_to_a_file_and_an_anchor_and_nothing_is_loaded_from_outside(site):
    faults, followed = [], 0
    for file in site.rglob("index.html"):
        for tag, address in set(re.findall(r'<(\w+\s[^>]*?)\b(?:href|src)="([^"]*)"', read(file))):
            url = urlsplit(address)
            if url.scheme or url.netloc:
                faults += [(file, address)] * (not re.match(r'a\s|link rel="canonical"', tag))
                continue
            target = (file.parent / unquote(url.path)).resolve()
            target = target / "index.html" if target.is_dir() else target
            followed += 1
            if not target.is_file() or (url.fragment and unquote(url.fragment) not in anchors(target)):
                faults.append((file, address))
    assert not faults
    assert followed > 1000


def test_every_font_that_a_style_sheet_names_is_served_by_the_site(site):
    sheet = site / "assets/vendor/fonts.css"
    urls = re.findall(r"url\(([^)]+)\)", sheet.read_text(encoding="utf-8"))
    assert len(urls) > 20
    assert [url for url in urls if not (sheet.parent / url).is_file()] == []


def test_no_page_shows_raw_tex_markdown_or_a_placeholder(site):
    faults = []
    for path in page_paths():
        file = site / path / "index.html"
        code = article_of(file).select("code, .gb-code, .gb-printed")
        verbatim = {id(text) for part in code for text in part.strings}
        prose = "".join(text for text in article_of(file).strings if id(text) not in verbatim)
        faults += [(path, line) for line in prose.splitlines() if RAW.search(line)]
        faults += [(path, x) for x in ("data-held", "arithmatex", "<autoref", "<!-- draw") if x in read(file)]
    assert not faults


def without_links(source):
    return re.sub(r"\[([^\[\]]+)\]\([^)\s]+\)", r"\1", "".join(source))


@pytest.mark.parametrize("notebook", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_has_its_download_and_every_cell_picture_and_equation(site, notebook):
    folder = site / "lessons" / notebook.stem
    article = article_of(folder / "index.html")
    cells = json.loads(notebook.read_bytes())["cells"]
    downloaded = json.loads((folder / article.select_one("a[download]")["href"]).resolve().read_bytes())[
        "cells"
    ]
    for got, cell in zip([x for x in downloaded if not x["id"].startswith("setup-")], cells, strict=True):
        if cell["cell_type"] == "markdown":  # the same text, with other links
            assert without_links(got["source"]) == without_links(cell["source"])
        else:
            assert got == cell
    assert "On Colab" in downloaded[1]["source"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    shown = [block.text.strip() for block in article.select(".gb-cell pre")]
    assert shown == ["".join(cell["source"]).strip() for cell in code]
    pictures = sum("image/svg+xml" in output.get("data", {}) for cell in code for output in cell["outputs"])
    assert len(article.select(".gb-picture > svg")) == pictures
    prose = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    assert len(article.select(".gb-equation[id]")) == prose.count(r"\tag{")
    names = {f"#{x['id']}": x["data-eq"].split() for x in article.select(".gb-equation[id][data-eq]")}
    lines = re.findall(r'class="gb-cell-line" data-eq="([^"]+)"', read(folder / "index.html"))
    of_cells = {name for line in lines for name in line.split()}
    assert of_cells == {name for each in names.values() for name in each if name.startswith("cell-")}
    tied_to_source = {anchor for anchor, each in names.items() if set(each) - of_cells}
    assert len(tied_to_source) == prose.count("<!-- eq")
    assert tied_to_source == {badge["href"] for badge in article.select(".gb-eq")}
    assert not article.select('[data-tag="solution"] > :not(details)'), "a solution is given away"


def test_the_home_page_and_the_navigation_group_the_lessons_into_parts(site):
    page = BeautifulSoup(read(site / "index.html"), "html.parser")
    groups = {
        part.find_previous("h3").text.rstrip("¶"): [link["href"] for link in part.select("a")]
        for part in page.select(".gb-course")
    }
    assert [links[0][8:10] for links in groups.values()] == ["01", "06", "10", "16", "22", "24", "29", "32"]
    assert sum(map(len, groups.values())) == len(LESSONS)
    sections = {item.label.text.strip(): item for item in page.select(".md-nav__item--section")}
    for title, links in groups.items():
        assert [link["href"] for link in sections[title].select("a")] == links


def test_the_api_pages_have_everything_that_is_public(site):
    import gradbook.hf
    import gradbook.parallel

    modules = (gb, gb.nn, gb.optim, gradbook.hf, gradbook.parallel)
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    public -= {"gradbook.nn", "gradbook.optim"}
    assert public <= set().union(*map(anchors, site.glob("api/*/index.html")))


def test_the_search_index_holds_words_and_no_markup(site):
    entries = json.loads((site / "search/search_index.json").read_bytes())["docs"]
    assert {entry["location"].partition("#")[0] for entry in entries} == set(page_paths())
    assert not [entry["location"] for entry in entries if re.search(r"katex-|\\frac|viewBox", entry["text"])]


def test_no_third_party_file_is_committed():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    tracked = run(need_program("git"), "ls-files", cwd=ROOT).splitlines()
    assert not [path for path in tracked if re.search(r"node_modules|\.min\.|\.(woff2?|ttf|otf)$", path)]
