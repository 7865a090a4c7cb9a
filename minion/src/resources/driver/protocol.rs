//! The JSON lines that a driver reads and writes. Users' programs depend on this format: keys may
//! be added, but never changed.

use brine_runtime::function::Return;
use brine_runtime::python;
use brine_wire::limits::DEPTH;
use brine_wire::value::{Map, Value, from_value, json, text};
use brine_wire::{Call, ResourceType};
use serde::{Deserialize, Deserializer, Serialize};

use crate::resources::resource::Resource;

const VERSION: u32 = 1;

/// A driver's response to one request.
#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    Returned(Return),
    Unsupported,
}

/// What a request for a state has besides the fields of one for a function.
#[derive(Serialize)]
pub(crate) struct StateRequest {
    pub(crate) test: bool,
    /// The state is reacting to `watch` or `listen`.
    pub(crate) watch: bool,
    pub(crate) files: Map,
    pub(crate) pillar: Map,
}

/// Appends a request line to `lines`.
pub(super) fn write_request(
    lines: &mut Vec<u8>,
    number: u64,
    (call, state): (&Call, Option<&StateRequest>),
    rtype: &ResourceType,
    resource: &Resource,
) {
    let request = RequestLine {
        version: VERSION,
        number,
        function: &call.function,
        args: call.args.iter().map(|argument| &argument.value).collect(),
        kwargs: call
            .kwargs
            .iter()
            .map(|(name, given)| (name.clone(), given.value.clone()))
            .collect(),
        rtype,
        id: &resource.id,
        grains: resource.grains(rtype),
    };
    let mut request = json!(request);
    // A state is not under `function`, so that no job's call can be mistaken for one.
    if let (Value::Object(fields), Value::Object(more)) = (&mut request, json!(state)) {
        fields.retain(|name, _| name != "function" && name != "args");
        fields.insert("state", call.function.as_str().into());
        fields.extend(more);
    }
    lines.extend(request.to_string().bytes());
    lines.push(b'\n');
}

/// Parses an answer line. Returns the request's number and the answer.
pub(super) fn parse_answer(line: &[u8]) -> Result<(u64, Answer), String> {
    // Serde would also accept a list for a struct.
    if !line.trim_ascii_start().starts_with(b"{") {
        return Err("it is not a JSON object".into());
    }
    let too_deep = || format!("nested deeper than the limit of {DEPTH} levels");
    let line = text::parse(line).map_err(|why| match why.problem.contains("deeper") {
        true => format!("it is {}", too_deep()),
        false => why.to_string(),
    })?;
    let AnswerLine { number, value, retcode, error, unsupported } =
        from_value(line).map_err(|why| why.to_string())?;
    let answer = match (unsupported, error, value) {
        (Some(true), ..) => Answer::Unsupported,
        (_, Some(error), _) => Answer::Returned(Return {
            value: format!("ERROR: {}", python::text(&error)).into(),
            retcode: retcode.filter(|retcode| *retcode != 0).unwrap_or(1),
        }),
        (_, None, Some(value)) if value.depth() > DEPTH => Answer::Returned(Return {
            value: format!("ERROR: the function ran, but its return is {}", too_deep()).into(),
            retcode: 1,
        }),
        (_, None, Some(value)) => Answer::Returned(Return { value, retcode: retcode.unwrap_or(0) }),
        (_, None, None) => return Err("it has none of `return`, `error` and `unsupported`".into()),
    };
    Ok((number, answer))
}

#[derive(Serialize)]
struct RequestLine<'a> {
    version: u32,
    number: u64,
    function: &'a str,
    args: Vec<&'a Value>,
    kwargs: Map,
    #[serde(rename = "type")]
    rtype: &'a ResourceType,
    id: &'a str,
    grains: Map,
}

#[derive(Deserialize)]
struct AnswerLine {
    number: u64,
    #[serde(rename = "return", default, deserialize_with = "even_null")]
    value: Option<Value>,
    retcode: Option<i32>,
    error: Option<Value>,
    unsupported: Option<bool>,
}

fn even_null<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(from).map(Some)
}

#[cfg(test)]
mod tests {
    use brine_runtime::arguments;
    use brine_wire::types::packed;
    use brine_wire::value::json;

    use super::*;

    #[test]
    fn a_request_of_version_1_is_exactly_this() {
        let call = arguments::parse("vm.resize", &["4".into(), "force=true".into()]);
        let packed = packed::pack(json!({"zone": "a\n"}).as_object().unwrap());
        let (mut line, resource) = (Vec::new(), Resource { index: 0, id: "web".into(), packed });
        write_request(&mut line, 7, (&call, None), &"vm".parse().unwrap(), &resource);
        let expected = concat!(
            r#"{"version":1,"number":7,"function":"vm.resize","args":[4],"kwargs":{"force":true},"#,
            r#""type":"vm","id":"web","grains":{"zone":"a\n","resource_id":"web"}}"#,
            "\n"
        );
        assert_eq!(String::from_utf8(line).unwrap(), expected);
    }

    #[test]
    fn an_answer_is_a_return_an_error_or_unsupported_and_may_have_other_keys() {
        let returned = |value, retcode| Answer::Returned(Return { value, retcode });
        for (rest, expected) in [
            (r#""return":null"#, returned(json!(null), 0)),
            (r#""return":[1],"retcode":3,"error":null,"later":{}"#, returned(json!([1]), 3)),
            (r#""error":"no","retcode":0,"return":null"#, returned(json!("ERROR: no"), 1)),
            (r#""unsupported":true"#, Answer::Unsupported),
        ] {
            let line = format!("{{\"number\":7,{rest}}}\r");
            assert_eq!(parse_answer(line.as_bytes()), Ok((7, expected)));
        }
        for line in [r#"{"number":7}"#, r#"{"return":1}"#, "[7,1,0,null,null]", "hello"] {
            assert!(parse_answer(line.as_bytes()).is_err(), "{line}");
        }
    }
}
