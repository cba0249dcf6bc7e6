"""The events of mkdocs, each handed to the module of `book` that deals with it."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import Files
from mkdocs.structure.pages import Page

from book import copying, drawn, equations, held, lessons, links, repository, vendor

# Pages for the search to prefer. It drops "out" and "of", and takes the "op" of `check_op` for "optimizer".
_BOOSTS = {"settings.md": 2, "api/your-own-op.md": 5}


def on_config(config: MkDocsConfig) -> None:
    held.clear()
    nav = config.nav or []
    at = nav.index({"Lessons": []})
    nav[at : at + 1] = [{part: [{x.title: x.uri} for x in found]} for part, found in lessons.parts().items()]
    if url := repository.address(config):
        # Not `repo_url`, with which the theme would ask GitHub's API for stars on every visit.
        nav.insert(at, {"The repository": url})
        config.copyright = f'{config.copyright} Its source is at <a href="{url}">{url}</a>.'


def on_files(files: Files, config: MkDocsConfig) -> None:
    for file in [*vendor.files(config), *lessons.files(config)]:
        files.append(file)
    for file in links.source_pages(files, config):
        files.append(file)


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if boost := _BOOSTS.get(page.file.src_uri):
        page.meta["search"] = {"boost": boost}
    return links.for_the_site(drawn.fill(markdown), Path(page.file.src_uri))


def on_page_content(html: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    equations.plain_titles(page.toc.items)
    return equations.typeset(html, page.file.src_uri)


def on_post_page(output: str, page: Page, config: MkDocsConfig) -> str:
    output = equations.tie_to_panes(held.release(output))
    return output if page.file.src_uri.startswith("source/") else copying.prepare(output)
