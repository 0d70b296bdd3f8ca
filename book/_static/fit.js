// Keep formulas and figures readable in a column of any width. tools/audit.py checks the result.
(() => {
  const LEAST_FORMULA = 0.7; // of its usual size
  const LEAST_LABEL = 10; // pixels
  const MOST_GROWTH = 1.15; // of a label against its figure. Any more, and labels would collide

  // MathJax 3 cannot break a line. So we box the pieces of a formula, and the browser wraps the
  // boxes as it does words. Boxes within boxes make it take the best kind of break first.
  const isGap = (part) => part?.localName === "mjx-mspace" && parseFloat(part.style.width) >= 1;
  const isRelation = (part) => part.localName === "mjx-mo" && part.getAttribute("space") === "4";
  const isOperator = (part) => part.localName === "mjx-mo" && part.getAttribute("space") === "3";
  const isSign = (part) => isRelation(part) || isOperator(part);
  const BREAKS_BEFORE = [
    (part, before) => isGap(before) || isGap(before.firstElementChild),
    (part, before, depth) => depth === 0 && isRelation(part),
    (part, before, depth) => depth === 0 && isOperator(part),
    (part, before, depth) => depth === 0 && part.hasAttribute("space") && !isSign(before),
    (part) => isSign(part),
  ];

  function boxPieces(whole, [breaksBefore, ...worseBreaks]) {
    if (!breaksBefore) return;
    const pieces = [];
    let depth = 0, before = null; // how many brackets are open, and the last part
    for (const part of whole.children) {
      if (!before || breaksBefore(part, before, depth)) pieces.push([]);
      pieces.at(-1).push(part);
      const symbol = ":scope > mjx-c, :scope > mjx-mo > mjx-c";
      const code = part.querySelector(symbol)?.classList[0];
      if (["mjx-c28", "mjx-c5B"].includes(code)) depth += 1; // ( and [
      if (["mjx-c29", "mjx-c5D"].includes(code)) depth -= 1;
      before = part;
    }
    if (pieces.length < 2) return boxPieces(whole, worseBreaks);
    whole.classList.add("book-wraps");
    for (const parts of pieces) {
      const box = document.createElement("book-piece");
      box.append(...parts);
      whole.append(box);
      boxPieces(box, worseBreaks);
    }
  }

  // What is still too wide, such as a matrix, shrinks. Only at the limit does it scroll.
  function fitFormula(formula) {
    const math = formula.querySelector("mjx-math");
    const room = contentWidth(blockAround(formula));
    formula.style.fontSize = "";
    formula.classList.remove("book-scrolls");
    if (!room || math.offsetWidth <= room) return;
    const scale = (room - 2) / math.offsetWidth;
    formula.style.fontSize = `${Math.max(scale, LEAST_FORMULA)}em`;
    letScroll(formula, scale < LEAST_FORMULA);
  }

  // A figure shrinks with the column, and its smallest labels grow a little to make up for that.
  // Where that is not enough, it stops shrinking and scrolls.
  const asDrawn = new WeakMap(); // the font size that a part of a label had before it grew
  function fitFigure(svg) {
    const drawnWidth = svg.viewBox.baseVal?.width;
    if (!drawnWidth || !svg.clientWidth) return;
    for (const part of svg.querySelectorAll("text, tspan")) {
      if (asDrawn.has(part)) part.style.fontSize = asDrawn.get(part);
    }
    const labels = [...svg.querySelectorAll("text")].map(measureLabel).filter(({ size }) => size);
    if (!labels.length) return;
    const smallest = Math.min(...labels.map((label) => label.size));
    svg.style.minWidth = `${(drawnWidth * LEAST_LABEL) / (smallest * MOST_GROWTH)}px`;
    const scale = svg.getScreenCTM().a;
    for (const { parts, size } of labels) {
      const growth = LEAST_LABEL / (size * scale);
      if (growth <= 1) continue;
      for (const [part, fontSize] of parts) {
        asDrawn.set(part, part.style.fontSize);
        part.style.fontSize = `${fontSize * growth}px`;
      }
    }
    letScroll(svg.parentElement, svg.clientWidth > svg.parentElement.clientWidth + 1);
  }

  // A label's size is that of its largest part, in the figure's own units: an exponent is smaller.
  function measureLabel(text) {
    const fontSize = (part) => parseFloat(getComputedStyle(part).fontSize);
    const parts = [text, ...text.querySelectorAll("tspan")].map((part) => [part, fontSize(part)]);
    const written = parts.filter(([part]) => [...part.childNodes].some((node) => node.data?.trim()));
    const inner = text.getScreenCTM(), outer = text.ownerSVGElement.getScreenCTM();
    const zoom = inner ? Math.hypot(inner.a, inner.b) / outer.a : 0;
    return { parts, size: zoom * Math.max(0, ...written.map(([, size]) => size)) };
  }

  function letScroll(box, scrolls) {
    if (scrolls) box.tabIndex = 0; // so that the arrow keys can scroll it
    else if (box.classList.contains("book-scrolls")) box.removeAttribute("tabindex");
    box.classList.toggle("book-scrolls", scrolls);
  }

  function blockAround(box) {
    const parent = box.parentElement;
    return getComputedStyle(parent).display === "inline" ? blockAround(parent) : parent;
  }

  function contentWidth(box) {
    const { paddingLeft, paddingRight } = getComputedStyle(box);
    return Math.max(0, box.clientWidth - parseFloat(paddingLeft) - parseFloat(paddingRight));
  }

  window.addEventListener("DOMContentLoaded", () => {
    const article = document.querySelector("article");
    const boxed = new WeakSet();
    const fitFigures = (within) => within.querySelectorAll("svg:has(text)").forEach(fitFigure);
    function fitAll() {
      for (const math of article.querySelectorAll(".math mjx-math")) {
        if (!boxed.has(math)) boxPieces(math, BREAKS_BEFORE);
        boxed.add(math);
        fitFormula(math.closest(".math"));
      }
      fitFigures(article);
    }

    let width = 0;
    new ResizeObserver(() => {
      if (article.clientWidth !== width) requestAnimationFrame(fitAll);
      width = article.clientWidth;
    }).observe(article);
    article.addEventListener("toggle", fitAll, true); // what is folded has no width
    window.addEventListener("load", () => window.MathJax?.startup?.promise.then(fitAll));
    // A slider puts a new figure in the place of the old one.
    new MutationObserver((changes) => {
      new Set(changes.map((change) => change.target)).forEach(fitFigures);
    }).observe(article, { childList: true, subtree: true });
  });
})();
