// The entry point. An explorable's code is fetched only by a page that has it.
import { tieEquations } from "./equations.js";
import { offerFullSize } from "./pictures.js";
import { markWordyTables } from "./tables.js";

const article = document.querySelector("article");
tieEquations(article);
offerFullSize(article);
markWordyTables(article);

// A browser restores on Back only the forms that came with the page, and ours are made by scripts.
function keepInputs(root) {
  const key = `${location.pathname}#${root.id}`, fields = [...root.querySelectorAll("input, select")];
  const property = (field) => (field.type === "checkbox" ? "checked" : "value");
  const kept = JSON.parse(sessionStorage.getItem(key)) ?? {};
  for (const field of fields.filter((x) => x.name in kept)) field[property(field)] = kept[field.name];
  root.querySelector("form").dispatchEvent(new Event("input", { bubbles: true }));
  addEventListener("pagehide", () => {
    sessionStorage.setItem(key, JSON.stringify(Object.fromEntries(fields.map((x) => [x.name, x[property(x)]]))));
  });
}

for (const name of ["memory-calculator", "logsumexp-stepper", "rope-dial", "attention-tiles"]) {
  for (const root of document.querySelectorAll(`#${name}.gb-explorable`)) {
    import(`./${name}.js`).then((explorable) => {
      explorable.start(root);
      keepInputs(root);
    });
  }
}
