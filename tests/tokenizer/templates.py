"""Chat templates written to have the habits of six families', and a tokenizer for any template.

The `generation` tags let Transformers say which tokens are the assistant's. We never read them.
"""

import json
import re

from companion.tokenizer import load_tokenizer, save_tokenizer

# A date in the system turn, tools tested against none, trimming, and one call at a time.
LLAMA_3 = """
{{- bos_token + '<|head|>system<|body|>\\n\\nToday: ' + strftime_now('%Y') + '\\n' -}}
{%- if tools is not none -%}{{- 'Functions: ' + tools | tojson(indent=1) -}}{%- endif -%}
{%- if messages[0].role == 'system' -%}{{- messages[0].content | trim -}}{%- endif -%}
{{- '<|eot|>' -}}
{%- for m in messages if m.role != 'system' -%}
  {{- '<|head|>' + ('ipython' if m.role == 'tool' else m.role) + '<|body|>\\n\\n' -}}
  {%- if m.role == 'tool' -%}{{- m.content | tojson + '<|eot|>' -}}
  {%- elif m.role == 'user' -%}{{- m.content | trim + '<|eot|>' -}}
  {%- else -%}{%- generation -%}
    {%- if 'tool_calls' in m -%}
      {%- if m.tool_calls | length > 1 -%}{{- raise_exception('One call at a time') -}}{%- endif -%}
      {{- m.tool_calls[0].function | tojson + '<|eom|>' -}}
    {%- else -%}{{- m.content | trim + '<|eot|>' -}}{%- endif -%}
  {%- endgeneration -%}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|head|>assistant<|body|>\\n\\n' -}}{%- endif -%}"""

# Reasoning is kept only after the last question, and a last answer always gets think tags.
QWEN_3 = """
{%- set seen = namespace(question=0) -%}
{%- for m in messages -%}
  {%- if m.role == 'user' -%}{%- set seen.question = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- if tools -%}{{- '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' -}}{%- endif -%}
{%- for m in messages -%}
  {%- if m.role == 'assistant' -%}
    {%- set thought = m.reasoning_content or '' -%}{%- set said = m.content -%}
    {%- if not thought and '</think>' in said -%}
      {%- set thought = said.split('</think>')[0].split('<think>')[-1] -%}
      {%- set said = said.split('</think>')[-1] -%}
    {%- endif -%}
    {{- '<|im_start|>assistant\\n' -}}{%- generation -%}
    {%- if loop.index0 > seen.question and (loop.last or thought) -%}
      {{- '<think>\\n' + thought + '\\n</think>\\n\\n' -}}
    {%- endif -%}
    {{- said -}}
    {%- for call in m.tool_calls -%}{{- '<call>' + call.function | tojson + '</call>' -}}{%- endfor -%}
    {{- '<|im_end|>' -}}{%- endgeneration -%}{{- '\\n' -}}
  {%- elif m.role == 'tool' -%}
    {{- '<|im_start|>user\\n<result>' + m.content + '</result><|im_end|>\\n' -}}
  {%- else -%}{{- '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}"""

# The system text goes into the last turn, and only if that is a question.
MISTRAL = """
{{- bos_token -}}
{%- for m in messages -%}
  {%- if m.role == 'user' -%}
    {%- if tools is not none and messages[loop.index:] | selectattr('role', 'eq', 'user') | list == [] -%}
      {{- '<|tools|>' + tools | tojson -}}
    {%- endif -%}
    {{- '<|inst|>' -}}
    {%- if loop.last and messages[0].role == 'system' -%}{{- messages[0].content + '\\n\\n' -}}{%- endif -%}
    {{- m.content + '<|/inst|>' -}}
  {%- elif m.role == 'tool' -%}{{- '<|result|>' + m.content + '<|/result|>' -}}
  {%- elif m.role == 'assistant' -%}{%- generation -%}
    {{- m.content | trim -}}
    {%- if m.tool_calls -%}{{- '<|calls|>' + m.tool_calls | tojson -}}{%- endif -%}
    {{- eos_token -}}
  {%- endgeneration -%}{%- endif -%}
{%- endfor -%}"""

# The system text joins the first question, turns must alternate, and there are no tools.
GEMMA = """
{{- bos_token -}}
{%- set system = messages[0].role == 'system' -%}
{%- for m in (messages[1:] if system else messages) -%}
  {%- if m.role != loop.cycle('user', 'assistant') -%}
    {{- raise_exception('Turns must alternate') -}}
  {%- elif m.role == 'user' -%}
    {{- '<|turn|>user\\n' + (messages[0].content + '\\n\\n' if system and loop.first else '') -}}
    {{- m.content | trim + '<|/turn|>\\n' -}}
  {%- else -%}
    {{- '<|turn|>model\\n' -}}
    {%- generation -%}{{- m.content | trim + '<|/turn|>' -}}{%- endgeneration -%}{{- '\\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|turn|>model\\n' -}}{%- endif -%}"""

# A default system turn, a last answer that ends in another token, and a prompt that opens a tag.
OLMO_3 = """
{%- if messages[0].role != 'system' -%}{{- '<|im_start|>system\\nBe kind.<|im_end|>\\n' -}}{%- endif -%}
{%- for m in messages -%}
  {{- '<|im_start|>' + ('environment' if m.role == 'tool' else m.role) + '\\n' -}}
  {%- if m.role == 'assistant' -%}
    {{- '<think>' if m.content.startswith('<think>') -}}
    {%- generation -%}
    {{- m.content.removeprefix('<think>') + (eos_token if loop.last else '<|im_end|>') -}}
    {%- endgeneration -%}{{- '\\n' if not loop.last -}}
  {%- else -%}{{- m.content + '<|im_end|>\\n' -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n<think>' -}}{%- endif -%}"""

# Channels, so an answer holds an end token. Thinking is dropped once a later answer is final.
GPT_OSS = """
{%- if tools -%}{{- '<|start|>developer<|message|>' + tools | tojson + '<|end|>' -}}{%- endif -%}
{%- for m in messages -%}
  {%- if m.role == 'assistant' -%}
    {%- set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') -%}
    {%- set closed = later | rejectattr('tool_calls') | list -%}
    {{- '<|start|>assistant' -}}{%- generation -%}
    {%- if m.thinking and (not closed if m.tool_calls else loop.last) -%}
      {{- '<|channel|>analysis<|message|>' + m.thinking + '<|end|><|start|>assistant' -}}
    {%- endif -%}
    {%- if m.tool_calls -%}
      {{- ' to=' + m.tool_calls[0].function.name + '<|channel|>commentary<|message|>' -}}
      {{- m.tool_calls[0].function.arguments | tojson + '<|call|>' -}}
    {%- else -%}
      {{- '<|channel|>final<|message|>' + m.content + ('<|return|>' if loop.last else '<|end|>') -}}
    {%- endif -%}{%- endgeneration -%}
  {%- else -%}{{- '<|start|>' + m.role + '<|message|>' + m.content + '<|end|>' -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|start|>assistant' -}}{%- endif -%}"""

# Thinking is dropped from every answer, even the last, as DeepSeek-R1's template does.
STRIPS_THINKING = """
{%- for m in messages -%}
  {{- '<|' + m.role + '|>' + m.content.split('</think>')[-1] + '<|end|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|assistant|>' -}}{%- endif -%}"""

FAMILIES = {
    "Llama 3": LLAMA_3,
    "Qwen3": QWEN_3,
    "Mistral": MISTRAL,
    "Gemma": GEMMA,
    "OLMo 3": OLMO_3,
    "gpt-oss": GPT_OSS,
}
CONTROL = re.compile(r"<\|[\w/]+\|>|<｜[\w▁]+｜>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]")


def with_template(tokenizer, template, folder):
    """A copy of the tokenizer, in which whatever looks like a control token there is one."""
    save_tokenizer(tokenizer, folder)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    parts = json.loads((folder / "tokenizer.json").read_bytes())
    new = sorted(
        token for token in {*CONTROL.findall(template)} if tokenizer.token_id(token) is None
    )
    for i, token in enumerate(new, start=tokenizer.vocab_size):
        parts["added_tokens"].append(parts["added_tokens"][0] | {"id": i, "content": token})
    (folder / "tokenizer.json").write_text(json.dumps(parts), encoding="utf-8")
    return load_tokenizer(folder)
