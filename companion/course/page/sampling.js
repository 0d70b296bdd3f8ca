// From a model's scores to the next token, by the rules of inference/sampling.py.

function softmax(scores) {
  const best = scores.reduce((a, b) => Math.max(a, b));
  const powers = Float64Array.from(scores, (score) => Math.exp(score - best));
  const total = powers.reduce((a, b) => a + b);
  return powers.map((power) => power / total);
}

/** The ids, from the highest score to the lowest. */
function ranked(scores) {
  return [...scores.keys()].sort((a, b) => scores[b] - scores[a] || a - b);
}

/** Lower the score of each token that the text already holds, whichever its sign. */
function penalized(logits, seen, penalty) {
  const lowered = logits.slice();
  for (const id of seen) lowered[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
  return lowered;
}

/** Rule out all but the k best tokens. */
function keepTopK(logits, k) {
  const worstKept = logits[ranked(logits)[Math.min(k, logits.length) - 1]];
  return logits.map((score) => (score < worstKept ? -Infinity : score));
}

/** Rule out all but the fewest tokens whose probabilities add up to p. */
function keepTopP(logits, p) {
  const chances = softmax(logits);
  const kept = logits.slice();
  let total = 0;
  for (const id of ranked(chances)) {
    if (total >= p) kept[id] = -Infinity;
    total += chances[id];
  }
  return kept;
}

/** The scores that a token is drawn from. Temperature 0 is greedy, and top-k 0 keeps all. */
function filtered(logits, { temperature, top_k = 0, top_p = 1 }) {
  let scores = Float64Array.from(logits);
  if (temperature === 0) {
    const best = ranked(scores)[0];
    return scores.map((_, id) => (id === best ? 0 : -Infinity));
  }
  scores = scores.map((score) => score / temperature);
  if (top_k) scores = keepTopK(scores, top_k);
  if (top_p < 1) scores = keepTopP(scores, top_p);
  return scores;
}

/** Lay the probabilities end to end, and take the token on which a random number falls. */
function choose(logits, sampling) {
  const chances = softmax(filtered(logits, sampling));
  let left = Math.random();
  for (const [id, chance] of chances.entries()) {
    left -= chance;
    if (left < 0) return id;
  }
  return ranked(chances)[0]; // rounding left the total just short of 1
}
