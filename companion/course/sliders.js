// Connects one slider on the page to its `draw` in the kernel. See bridge.py.
// It holds no element, because JupyterLab adds and removes outputs as the reader scrolls.

function initialize({ model }) {
  const selector = `.llama-slider[data-id="${model.get("slider")}"]`;
  const alive = document.createElement("style");
  alive.textContent = `${selector} .llama-typed { display: block !important }
    ${selector} .llama-fixed { display: none }`;
  let drawing = null; // the slider whose picture the kernel is drawing
  let waiting = null; // the slider that has changed since then

  // One request at a time, so that fast dragging cannot build a queue.
  function ask(slider) {
    slider.setAttribute("aria-busy", "true");
    if (drawing) {
      waiting = slider;
      return;
    }
    drawing = slider;
    const inputs = [...slider.querySelectorAll(".llama-control input")];
    const values = inputs.map((input) =>
      input.type === "range" ? input.valueAsNumber : input.value.toWellFormed(),
    );
    try {
      model.send({ values });
    } catch {
      disconnect(); // the kernel was shut down
    }
  }

  function receive(message) {
    if (message.ready) {
      document.head.append(alive);
      document.addEventListener("input", changed);
      return;
    }
    const [drawn, next] = [drawing, waiting];
    drawing = waiting = null;
    if (drawn && drawn !== next) {
      drawn.querySelector(".llama-frame").innerHTML = message.html;
      drawn.removeAttribute("aria-busy");
    }
    if (next) ask(next);
  }

  function changed(event) {
    const slider = event.target.closest(selector);
    if (slider) ask(slider);
  }

  // Back to the frames, and to the text that they were drawn with.
  function disconnect() {
    alive.remove();
    document.removeEventListener("input", changed);
    for (const slider of document.querySelectorAll(selector)) {
      for (const box of slider.querySelectorAll(".llama-typed")) box.value = box.defaultValue;
      slider.removeAttribute("aria-busy");
      slider.dispatchEvent(new Event("input"));
    }
  }

  model.on("msg:custom", receive);
  model.on("comm_live_update", disconnect); // the kernel restarts
  model.send({}); // A notebook can store a widget, so only an answer shows that a kernel is there.
  return disconnect;
}

export default { initialize, render() {} };
