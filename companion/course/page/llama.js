// LLaMA 2, from tokens to logits. Read it beside model/llama.py, whose names it keeps.
//
// It reads one token at a time, so there is no batch and no mask: a token can only look at those
// that were read before it. A vector is a Float32Array, and so is a matrix, row after row.

function dot(a, b) {
  let sum = 0;
  for (let i = 0; i < a.length; i++) sum += a[i] * b[i];
  return sum;
}

function add(a, b) {
  return a.map((value, i) => value + b[i]);
}

/** nn.Linear: the dot product of x with each row. Nearly all the time is spent here. */
function linear(weight, x) {
  const inputs = x.length;
  const y = new Float32Array(weight.length / inputs);
  for (let row = 0; row < y.length; row++) {
    const start = row * inputs;
    let sum = 0;
    for (let i = 0; i < inputs; i++) sum += weight[start + i] * x[i];
    y[row] = sum;
  }
  return y;
}

/** Cut a vector into heads of d numbers each. */
function heads(x, d) {
  return Array.from({ length: x.length / d }, (_, head) => x.subarray(head * d, (head + 1) * d));
}

/** Scale a token's vector to a root mean square of 1, then by a learned gain. */
function rmsNorm(weight, x, eps) {
  const scale = 1 / Math.sqrt(dot(x, x) / x.length + eps);
  return x.map((value, i) => weight[i] * value * scale);
}

/** How far each pair of numbers turns at this position: the first fast, the last slowly. */
function ropeAngles(position, d, theta) {
  const exponents = Float32Array.from({ length: d / 2 }, (_, pair) => (2 * pair) / d);
  const speeds = exponents.map((exponent) => 1 / Math.fround(theta ** exponent));
  return speeds.map((speed) => position * speed);
}

/** Turn each pair of numbers in a head. Number i pairs with number i + d/2. */
function applyRope(x, angles) {
  const half = angles.length;
  const turned = new Float32Array(x.length);
  angles.forEach((angle, i) => {
    const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
    turned[i] = x[i] * cos - x[i + half] * sin;
    turned[i + half] = x[i + half] * cos + x[i] * sin;
  });
  return turned;
}

/** One head of one token: an average of the values, in which a key like the query counts more. */
function attend(query, keys, values) {
  const weights = softmax(keys.map((key) => dot(query, key) / Math.sqrt(query.length)));
  const mixed = new Float32Array(query.length);
  values.forEach((value, seen) => {
    for (let i = 0; i < mixed.length; i++) mixed[i] += weights[seen] * value[i];
  });
  return mixed;
}

function silu(x) {
  return x / (1 + Math.exp(-x));
}

class Llama {
  constructor(config, weights) {
    this.config = config;
    this.weights = weights; // by their names in the state dict
    // The KV cache: what was computed for each token so far. Only the keys and values are needed
    // to go on. The queries and the residual stream are kept for the views to draw.
    this.tokens = [];
  }

  weight(layer, name) {
    return this.weights[`model.layers.${layer}.${name}.weight`];
  }

  /** Grouped-query attention, for the newest token: H query heads share G key/value heads. */
  attention(layer, x, angles) {
    const { head_dim, n_heads, n_kv_heads } = this.config;
    const project = (name) => heads(linear(this.weight(layer, `self_attn.${name}`), x), head_dim);
    const q = project("q_proj").map((head) => applyRope(head, angles));
    const k = project("k_proj").map((head) => applyRope(head, angles));
    const v = project("v_proj");
    this.tokens.at(-1).layers.push({ q, k, v });

    const joined = new Float32Array(n_heads * head_dim);
    q.forEach((query, head) => {
      const shared = Math.floor(head / (n_heads / n_kv_heads));
      const keys = this.tokens.map((token) => token.layers[layer].k[shared]);
      const values = this.tokens.map((token) => token.layers[layer].v[shared]);
      joined.set(attend(query, keys, values), head * head_dim);
    });
    return linear(this.weight(layer, "self_attn.o_proj"), joined);
  }

  /** The MLP. It widens the token twice, and one copy gates the other. */
  swiGLU(layer, x) {
    const gate = linear(this.weight(layer, "mlp.gate_proj"), x);
    const up = linear(this.weight(layer, "mlp.up_proj"), x);
    const gated = gate.map((value, i) => silu(value) * up[i]);
    return linear(this.weight(layer, "mlp.down_proj"), gated);
  }

  /** Pass one more token through every block. Both steps of a block add to x. */
  read(id) {
    const { dim, n_layers, head_dim, rope_theta, norm_eps } = this.config;
    const angles = ropeAngles(this.tokens.length, head_dim, rope_theta);
    let x = this.weights["model.embed_tokens.weight"].slice(id * dim, (id + 1) * dim);
    const stream = [x];
    this.tokens.push({ id, stream, layers: [] });

    for (let layer = 0; layer < n_layers; layer++) {
      const normed = (name) => rmsNorm(this.weight(layer, name), x, norm_eps);
      x = add(x, this.attention(layer, normed("input_layernorm"), angles));
      stream.push(x);
      x = add(x, this.swiGLU(layer, normed("post_attention_layernorm")));
      stream.push(x);
    }
  }

  /** A score for every token that could come next. By default, after all that has been read. */
  logits(x = this.tokens.at(-1).stream.at(-1)) {
    const head = this.weights["lm_head.weight"] ?? this.weights["model.embed_tokens.weight"];
    return linear(head, rmsNorm(this.weights["model.norm.weight"], x, this.config.norm_eps));
  }
}
