document.querySelectorAll("form.controls").forEach((form, number) => {
  const notice = form.nextElementSibling;
  const gallery = notice.nextElementSibling;
  const cards = [...gallery.children];
  const wording = new Map(cards.map((card) => [card, card.textContent.toLowerCase()]));
  const name = (card) => card.querySelector("h3").textContent;
  const orders = {
    worst: () => 0,
    least: (a, b) => a.dataset.effort - b.dataset.effort,
    most: (a, b) => b.dataset.effort - a.dataset.effort,
    name: (a, b) => name(a).localeCompare(name(b), undefined, { numeric: true }),
  };
  const { outcome, label, search, order, count } = form.elements;
  let sortedBy = order.value;

  const show = () => {
    for (const card of cards) {
      card.hidden =
        (outcome.value && card.dataset.outcome !== outcome.value) ||
        (label?.value && card.dataset.label !== label.value) ||
        !wording.get(card).includes(search.value.toLowerCase());
    }
    if (sortedBy !== order.value) gallery.append(...cards.toSorted(orders[(sortedBy = order.value)]));
    const hidden = cards.filter((card) => card.hidden).length;
    const filters = [outcome, label, search].map((control) => control?.value).filter(Boolean);
    count.value = `${cards.length - hidden} of ${cards.length} shown`;
    notice.hidden = !hidden;
    notice.textContent = `${hidden} of ${cards.length} cards are hidden by the filter: ${filters.join(", ")}.`;
  };

  // The browser would restore the controls after Back, but not the cards. So the history keeps the choices.
  const restore = () => {
    for (const [key, value] of history.state?.[number] ?? []) form.elements[key].value = value;
    show();
  };
  const remember = () => history.replaceState({ ...history.state, [number]: [...new FormData(form)] }, "");
  form.addEventListener("input", () => (show(), remember()));
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("popstate", () => (restore(), remember()));
  form.hidden = false;
  restore();
});

const dialog = document.querySelector("dialog");
const [large, stored, choices, zoom] = ["img", "a", ".choices", "select"].map((part) => dialog.querySelector(part));

function enlarge(link) {
  const image = link.querySelector("img");
  const [width, height] = ["width", "height"].map((side) => Number(image.getAttribute(side)));
  const caption = (each) => each.nextElementSibling.textContent;
  if (!dialog.open) {
    const room = Math.min((innerWidth - 64) / width, (innerHeight - 160) / height);
    zoom.value = [...zoom.options].findLast((option) => option.value <= room)?.value ?? 1;
    const buttons = [...link.closest(".pictures").querySelectorAll(".enlarge")].map((each) =>
      Object.assign(document.createElement("button"), { type: "button", textContent: caption(each), onclick: () => enlarge(each) }),
    );
    choices.replaceChildren(...buttons);
    dialog.showModal();
  }
  for (const button of choices.children) button.ariaPressed = button.textContent === caption(link);
  Object.assign(large, { src: image.src, alt: caption(link), width: width * zoom.value, height: height * zoom.value });
  dialog.querySelector("p").textContent = `${width} x ${height} pixels, exactly as they were judged.`;
  stored.href = link.href;
  zoom.oninput = () => enlarge(link);
}

addEventListener("click", (event) => {
  const link = event.target.closest(".enlarge");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    enlarge(link);
  } else if (event.target === dialog) dialog.close();
});
addEventListener("beforeprint", () => document.querySelectorAll("img").forEach((image) => (image.loading = "eager")));
