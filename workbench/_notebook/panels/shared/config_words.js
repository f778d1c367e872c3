// What can be typed at a place in a config. The text may be broken, so only brackets are followed.

const WORD_OR_MARK = /#.*|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|[\w.+-]+|\S/g;
const OPEN_STRING = /^(?:"(?:\\.|[^"\\])*|'(?:\\.|[^'\\])*)$/;

/** The brackets that are open at the end of `tokens`, and the field whose value comes next. */
function followBrackets(tokens, blocks) {
  const open = [{ name: "", fields: blocks[""], given: {} }];
  let field = null;
  for (const token of tokens) {
    const inner = open.at(-1);
    const name = field ?? (inner.isList ? inner.name : null);
    if (token === "[") open.push({ ...inner, name, isList: true });
    else if (token === "{" || token === "<") {
      open.push({ name, fields: blocks[inner.fields?.[name]?.block], given: {} });
    } else if ("]}>".includes(token)) open.splice(Math.max(1, open.length - 1));
    else if (token === ":" || token[0] === "#") continue;
    else if (field) inner.given[field] = token.replace(/^["']|["']$/g, "");
    else if (!inner.isList && /^[a-z]/i.test(token)) {
      inner.given[(field = token)] = "";
      continue;
    }
    field = null;
  }
  return { open, field: field ?? (open.at(-1).isList ? open.at(-1).name : null) };
}

/** The names that suit the text field `field` in the innermost of the `open` blocks. */
function namesFor(field, open, words, text) {
  const [block, outer] = open.filter(({ isList }) => !isList).reverse();
  const { input, output } = words.tensors;
  const member = Object.hasOwn(words.models, outer?.given.model_name)
    ? words.models[outer.given.model_name]
    : {};
  const written = () => [...text.matchAll(/\b(?:name|value)\s*:\s*"([^"\n]+)"/g)].map((m) => m[1]);
  const flowing = () => written().filter((name) => name !== words.name);
  const sources = {
    ".name": () => [words.name],
    ".backend": () => words.backends,
    ".platform": () => words.platforms,
    "input.name": () => input,
    "output.name": () => output,
    "inputs.key": () => input,
    "control_input.name": () => input,
    "state.input_name": () => input,
    "state.output_name": () => output,
    "batch_input.source_input": () => input,
    "batch_input.target_name": () => input,
    "batch_output.source_input": () => input,
    "batch_output.target_name": () => output,
    "step.model_name": () => Object.keys(words.models),
    "input_map.key": () => member.input ?? [],
    "output_map.key": () => member.output ?? [],
    "input_map.value": flowing,
    "output_map.value": flowing,
  };
  return [...new Set(sources[`${block.name}.${field}`]?.())];
}

/** A field's name with its punctuation. The caret lands between `before` and `after`. */
function fieldOption(label, { kind, list }, rest) {
  const detail = list ? `${kind} list` : kind;
  if (/^\s*[:[{<]/.test(rest)) return { label, detail, before: label };
  if (kind === "block") {
    return { label, detail, before: label + (list ? " [ { " : " { "), after: list ? " } ]" : " }" };
  }
  return { label, detail, before: label + (list ? ": [ " : ": "), after: list ? " ]" : "" };
}

/** `{start, end, options}`: an option replaces that span. Unless `asked`, only while typing. */
export function wordsAt(text, caret, words, asked) {
  const found = [...text.slice(0, caret).matchAll(WORD_OR_MARK)];
  const last = found.at(-1);
  const touching = last && last.index + last[0].length === caret ? last[0] : "";
  if (touching[0] === "#") return null;
  const inString = OPEN_STRING.test(touching);
  const typed = inString || /^\w/.test(touching) ? found.pop()[0] : "";
  const tail = inString ? new RegExp(`^[^"'\\s]*${typed[0]}|^`) : typed ? /^\w*/ : /^/;
  const end = caret + text.slice(caret).match(tail)[0].length;
  const { open, field } = followBrackets(found.flat(), words.blocks);
  const { fields = {}, given } = open.at(-1);

  let options = [];
  if (field) {
    const { kind, values } = fields[field] ?? {};
    const others = text.slice(0, caret - typed.length) + text.slice(end);
    if (kind === "choice" && !inString) options = values.map((label) => ({ label, before: label }));
    if (kind === "text") {
      const names = namesFor(field, open, words, others);
      options = names.map((label) => ({ label, before: JSON.stringify(label) }));
    }
    if (!typed && !asked && !/: $/.test(text.slice(0, caret))) return null;
  } else if (!inString && (typed || asked)) {
    options = Object.entries(fields)
      .filter(([name, { kind, list }]) => list || kind === "block" || !Object.hasOwn(given, name))
      .map(([name, described]) => fieldOption(name, described, text.slice(end)));
  }

  const needle = typed.slice(inString ? 1 : 0);
  if (!asked && options.some(({ label }) => label === needle)) return null;
  const place = ({ label }) => label.toLowerCase().indexOf(needle.toLowerCase());
  options = options.filter((option) => place(option) >= 0);
  options.sort((one, other) => Math.sign(place(one)) - Math.sign(place(other)));
  return options.length ? { start: caret - typed.length, end, options } : null;
}
