// A narrow screen shrinks a picture's labels. Its button shows it at full size, to be scrolled sideways.

export function offerFullSize(article) {
  for (const picture of article.querySelectorAll(".gb-picture")) {
    const button = Object.assign(document.createElement("button"), { className: "gb-enlarge", textContent: "Enlarge" });
    button.addEventListener("click", () => {
      button.textContent = picture.classList.toggle("gb-full-size") ? "Fit to the screen" : "Enlarge";
    });
    picture.after(button);
  }
}
