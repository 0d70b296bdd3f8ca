// Text to ids, and back: byte-pair encoding, with the vocabulary that packing.py wrote.

// A text is first cut into words, and no merge joins two words.
const WORDS = {
  // GPT-2's pattern. JavaScript's own \s is not quite Unicode's white space.
  gpt2: /'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+/gu,
  spaces: / *[^ ]+| +/gu,
  none: /.+/gsu,
};

class Tokenizer {
  constructor({ words, bytes, byte_ids, characters, merges, eos_id, stop_ids, control_ids }) {
    this.words = WORDS[words];
    this.bytes = bytes; // what each id stands for
    this.byteIds = byte_ids;
    this.characters = new Map(characters); // empty if words start as bytes
    this.eosId = eos_id;
    this.stopIds = stop_ids;
    this.controlIds = control_ids;
    this.merges = new Map();
    merges.forEach(([left, right, joined], rank) => {
      this.merges.set(`${left} ${right}`, { left, right, joined, rank });
    });
  }

  /** Each word, as the ids that it has before any merge. */
  split(text) {
    const utf8 = new TextEncoder();
    const spell = (character) => {
      if (this.characters.has(character)) return [this.characters.get(character)];
      return Array.from(utf8.encode(character), (byte) => this.byteIds[byte]);
    };
    const words = text.match(this.words) ?? [];
    return words.map((word) => [...word].flatMap(spell));
  }

  /** Of the merges that fit in these words, the one that was learned first. Null if none fits. */
  firstMerge(words) {
    let first = null;
    for (const word of words) {
      for (let at = 0; at < word.length - 1; at++) {
        const merge = this.merges.get(`${word[at]} ${word[at + 1]}`);
        if (merge && (!first || merge.rank < first.rank)) first = { ...merge, word, at };
      }
    }
    return first;
  }

  /** Join pairs in `words` until no merge fits. Yield each merge once it is made. */
  *merging(words) {
    while (true) {
      const merge = this.firstMerge(words);
      if (!merge) return;
      merge.word.splice(merge.at, 2, merge.joined);
      yield merge;
    }
  }

  /** Text is always text: spelling <|end|> never gives that control token. */
  encode(text) {
    const words = this.split(text);
    for (const word of words) Array.from(this.merging([word]));
    return words.flat();
  }

  /** <|user|>Who found the kite?<|end|><|assistant|>, as in tokenizer/chat.py. */
  encodeChat(turns) {
    const control = this.controlIds;
    const ids = turns.flatMap(({ role, content }) => [
      control[role],
      ...this.encode(content),
      control.end,
    ]);
    return [...ids, control.assistant];
  }

  /** A character can span several tokens. One that is not yet whole is left out. */
  decode(ids) {
    const bytes = Uint8Array.from(ids.flatMap((id) => this.bytes[id]));
    return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes, { stream: true });
  }
}
