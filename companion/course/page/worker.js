// The model's own thread, so that typing never waits for it.
//
// The page asks for a job. A job is a generator: it yields what the page should show, or nothing
// if it only pauses. At each pause, a newer request takes its place.

const MOST_NEW_TOKENS = 200;
const MOST_DRAWN = 32; // tokens in a picture of attention

let llama, tokenizer, header;

/** The reverse of `pack`, in packing.py. */
async function unpack(packed) {
  const letters = atob(packed);
  const zipped = new Uint8Array(letters.length);
  for (let i = 0; i < zipped.length; i++) zipped[i] = letters.charCodeAt(i);
  const stream = new Blob([zipped]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());

  const endOfHeader = bytes.indexOf("\n".charCodeAt(0));
  header = JSON.parse(new TextDecoder().decode(bytes.subarray(0, endOfHeader)));
  tokenizer = new Tokenizer(header.tokenizer);

  const planes = bytes.subarray(endOfHeader + 1);
  const count = planes.length / 4;
  const joined = new Uint8Array(planes.length);
  for (let plane = 0; plane < 4; plane++) {
    for (let i = 0; i < count; i++) joined[4 * i + plane] = planes[plane * count + i];
  }
  const numbers = new Float32Array(joined.buffer);
  const weights = {};
  let start = 0;
  for (const [name, size] of header.sizes) {
    weights[name] = numbers.subarray(start, start + size);
    start += size;
  }
  llama = new Llama(header.config, weights);
}

/** In training, a new document follows the end of the one before. */
function encodePrompt(text) {
  return text ? tokenizer.encode(text) : [tokenizer.eosId];
}

/** Bring the model to the end of `ids`. What it has read already is not read again. */
function* read(ids) {
  const context = llama.config.max_seq_len;
  if (ids.length > context) {
    throw new Error(`That is ${ids.length} tokens, and this model reads ${context} at most. Shorten it.`);
  }
  let same = 0;
  while (same < ids.length && llama.tokens[same]?.id === ids[same]) same++;
  llama.tokens.length = same;
  for (const id of ids.slice(same)) {
    llama.read(id);
    yield;
  }
}

/** Write until a stop token, a stop text or a limit. `mayStart` limits the first token. */
function* generate(prompt, sampling, mayStart = () => true) {
  const written = [];
  const room = Math.min(MOST_NEW_TOKENS, llama.config.max_seq_len + 1 - prompt.length);
  while (true) {
    const seen = [...prompt, ...written];
    yield* read(seen);
    let logits = penalized(llama.logits(), seen, header.repetition_penalty);
    if (!written.length) logits = logits.map((score, id) => (mayStart(id) ? score : -Infinity));
    const id = choose(logits, sampling);
    const isStop = tokenizer.stopIds.includes(id);
    if (!isStop) written.push(id);

    const text = tokenizer.decode(written);
    const stops = header.stop.map((stop) => text.indexOf(stop)).filter((at) => at >= 0);
    const ended = isStop || stops.length > 0;
    const cutShort = !ended && written.length === room;
    yield { prompt, text: text.slice(0, Math.min(...stops)), count: written.length, cutShort };
    if (ended || cutShort) return;
  }
}

const JOBS = {
  *about() {
    yield { config: header.config, labels: header.labels, stopIds: tokenizer.stopIds };
  },

  *write({ text, sampling }) {
    if (!/[^ ] $/.test(text)) return yield* generate(encodePrompt(text), sampling);
    // A space belongs to the token after it. So take it back, and let the model write it.
    const startsWord = (id) => tokenizer.decode([id]).startsWith(" ");
    for (const update of generate(encodePrompt(text.slice(0, -1)), sampling, startsWord)) {
      yield update && { ...update, text: update.text.slice(1) };
    }
  },

  *chat({ turns, sampling }) {
    const context = llama.config.max_seq_len;
    const room = context - Math.min(MOST_NEW_TOKENS, Math.floor(context / 4)); // some to answer in
    let kept = turns;
    while (kept.length > 1 && tokenizer.encodeChat(kept).length > room) kept = kept.slice(2);
    for (const update of generate(tokenizer.encodeChat(kept), sampling)) {
      yield update && { ...update, forgotten: turns.length - kept.length };
    }
  },

  /** The text's ids, and its tokens before any merge and after each one. */
  *tokens({ text }) {
    const words = tokenizer.split(text);
    const steps = [{ ids: words.flat() }];
    for (const { left, right, joined, rank } of tokenizer.merging(words)) {
      if (steps.at(-1).rank === rank) steps.pop(); // the same merge, in another place
      steps.push({ ids: words.flat(), left, right, joined, rank });
    }
    yield { ids: tokenizer.encode(text), steps };
  },

  /** For each head of a layer, every query's dot product with every key: H × T × S. */
  *attention({ text, layer }) {
    const all = encodePrompt(text);
    const ids = all.slice(0, Math.min(MOST_DRAWN, llama.config.max_seq_len));
    yield* read(ids);
    const { n_heads, n_kv_heads } = llama.config;
    const tokens = llama.tokens.map((token) => token.layers[layer]);
    const scores = Array.from({ length: n_heads }, (_, head) => {
      const shared = Math.floor(head / (n_heads / n_kv_heads));
      return tokens.map(({ q }) => tokens.map(({ k }) => dot(q[head], k[shared])));
    });
    yield { ids, scores, leftOut: all.length - ids.length };
  },

  /** The logits that the head would give at each point of one token's residual stream. */
  *layers({ text, position = -1 }) {
    const ids = encodePrompt(text);
    yield* read(ids);
    yield { ids, logits: llama.tokens.at(position).stream.map((x) => llama.logits(x)) };
  },

  *next({ text }) {
    yield* read(encodePrompt(text));
    yield { logits: llama.logits() };
  },

  *decode({ ids }) {
    yield tokenizer.decode(ids);
  },
};

let unpacked, newest;

onmessage = async ({ data: request }) => {
  if (request.packed) {
    unpacked = unpack(request.packed);
    return;
  }
  newest = request;
  const { number, job, input } = request;
  try {
    await unpacked;
    if (newest !== request) return;
    let paused = performance.now();
    let due = paused; // `pace` spreads the updates out, so that the eye can follow the writing
    for (const update of JOBS[job](input)) {
      if (update !== undefined) {
        postMessage({ number, update });
        due += input.pace ?? 0;
      }
      const now = performance.now();
      if (due > now || now - paused > 20) {
        await new Promise((resume) => setTimeout(resume, due - now));
        if (newest !== request) return;
        paused = performance.now();
      }
    }
    postMessage({ number, done: true });
  } catch (error) {
    postMessage({ number, error: error.message });
  }
};
