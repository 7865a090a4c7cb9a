//! The functions of `slsutil` and `defaults` that write and read text.

use brine_jinja::{Arguments, Dict, Result, Value, Wrapper, fail, spend};
use brine_runtime::yaml::{YamlError, ensure_no_octal};

use super::portable::{PortableFunction, function};
use crate::template::filters::{json, load, yaml};
use crate::template::traverse::traverse;

pub(in crate::template) const RENDERER: &str = "slsutil.renderer";

pub(super) const FUNCTIONS: &[PortableFunction] = &[
    function(
        "defaults.get",
        "key! default",
        "Returns a value from a formula's defaults.yaml or defaults.json. `key` starts with the \
         formula's directory, as in `web:port`.",
        formula_default,
    ),
    function(
        "slsutil.banner",
        "width commentchar! borderchar! blockstart! blockend! title! text! newline",
        "Returns a comment in a frame, for the top of a managed file.",
        banner,
    ),
    function(
        "slsutil.boolstr",
        "value true! false!",
        "Returns `true` or `false` as a string, or what is given in the argument of that name.",
        |arguments| {
            let [value, yes, no] = arguments.bind(["value", "true", "false"])?;
            Ok(if value.value()?.is_true()? { yes.or("true") } else { no.or("false") })
        },
    ),
    function(
        "slsutil.deserialize",
        "serializer stream_or_string!",
        "Parses a text as json or yaml.",
        |arguments| {
            let [format, text] = arguments.bind(["serializer", "stream_or_string"])?;
            // Unlike in an SLS file, Salt reads `0644` as octal here.
            if format.text()? == "yaml"
                && let Err(YamlError { line, .. }) = ensure_no_octal(text.text()?)
            {
                fail!(
                    "line {line} has a number that begins with 0, which is not supported; quote it"
                );
            }
            load::parse(format.text()?, text.text()?)
        },
    ),
    function(
        RENDERER,
        "path! string! default_renderer kwargs",
        "Renders a file or a string, by jinja|yaml unless its first line or `default_renderer` \
         names other renderers. Further keywords are variables.",
        |arguments| arguments.call_host(RENDERER),
    ),
    function(
        "slsutil.serialize",
        "serializer obj kwargs",
        "Writes a value as json or yaml.",
        |mut arguments| {
            let format = arguments
                .remove_named("serializer")
                .map_or_else(|| arguments.shift("serializer"), Ok)?;
            match format.as_str() {
                Some("json") => json::dumps(arguments, "obj", false).map(Value::from),
                Some("yaml") => yaml::serialize(arguments),
                _ => fail!("the serializer must be json or yaml"),
            }
        },
    ),
];

fn formula_default(arguments: Arguments) -> Result {
    let (caller, [key, default]) = (arguments.caller(), arguments.bind(["key", "default"])?);
    let (formula, path) = key.text()?.split_once(':').unwrap_or((key.text()?, ""));
    let mut all = Value::None;
    for format in ["yaml", "json"] {
        let url = format!("salt://{formula}/defaults.{format}");
        if let Some(text) = caller.call("cp.get_file_str", &[url.into()])?.as_str() {
            let data = load::parse(format, text)?;
            all = if data.is_true()? { data } else { Dict::default().into() };
            break;
        }
    }
    if path.is_empty() {
        return Ok(all);
    }
    Ok(traverse(&all, &path.into(), ":")?.unwrap_or_else(|| default.or("")))
}

fn banner(arguments: Arguments) -> Result {
    let caller = arguments.caller();
    let [width, comment, border, start, end, title, text, newline] = arguments.bind([
        "width",
        "commentchar",
        "borderchar",
        "blockstart",
        "blockend",
        "title",
        "text",
        "newline",
    ])?;
    let (comment, width) = (comment.text_or("#")?, width.integer_or(72)?.max(0) as usize);
    let (left, right) = (comment.trim_end(), comment.trim());
    let room = width.saturating_sub(left.chars().count() + right.chars().count() + 2);
    if room == 0 {
        fail!("`width` leaves no room for text");
    }
    spend(width.saturating_mul(16))?;
    let rule = String::from_iter(border.text_or("#")?.chars().take(1)).repeat(room + 2);
    let gap = " ".repeat(width.saturating_sub(2 * comment.chars().count()));
    let (border, spacer) = (format!("{comment}{rule}{right}"), format!("{comment}{gap}{comment}"));
    let framed = |text: &str, is_centered: bool| {
        let wrapper = Wrapper { width: room, breaks_long_words: true, breaks_on_hyphens: true };
        let lines = wrapper.wrap(&text.replace(|c| matches!(c, '\t'..='\r'), " "));
        spend(lines.len().saturating_mul(width))?;
        let frame = |line: String| {
            let line = match is_centered {
                true => caller.filter("center", &[line.into(), room.into()])?.text()?.to_string(),
                false => line.clone() + &" ".repeat(room - line.chars().count()),
            };
            Ok(format!("{left} {line} {right}"))
        };
        lines.into_iter().map(frame).collect::<Result<Vec<_>>>()
    };
    let [start, end, title, text] =
        [&start, &end, &title, &text].map(|it| it.non_none().map(|it| it.text()).transpose());
    let mut lines = Vec::from_iter(start?.map(String::from));
    lines.extend([border.clone(), spacer.clone()]);
    lines.extend(framed(title?.unwrap_or("THIS FILE IS MANAGED BY BRINE"), true)?);
    lines.push(spacer);
    lines.extend(framed(
        text?.unwrap_or("Changes made here are lost at the next state run."),
        false,
    )?);
    lines.extend([border].into_iter().chain(end?.map(String::from)));
    Ok((lines.join("\n") + if newline.flag(false)? { "\n" } else { "" }).into())
}
