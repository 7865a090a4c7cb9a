//! The functions that every template has.

use std::rc::Rc;

use super::Table;
use crate::value::{Object, Range};
use crate::{Arguments, Dict, List, Result, Value, fail, limits, methods};

pub(super) const FUNCTIONS: Table = &[
    ("dict", |arguments| map(arguments, false).map(Value::Dict)),
    ("odict", |arguments| map(arguments, true).map(Value::Dict)),
    ("namespace", |arguments| Ok(Object::Namespace(map(arguments, false)?).into())),
    ("range", range),
    ("cycler", |arguments| match arguments.only_positional()? {
        items if items.is_empty() => fail!("a cycler needs at least one item"),
        items => Ok(Object::Cycler(List::new(items), 0.into()).into()),
    }),
    ("joiner", |arguments| {
        let [separator] = arguments.bind(["sep"])?;
        Ok(Object::Joiner(List::new(vec![separator.or(", ")]), false.into()).into())
    }),
];

fn map(arguments: Arguments, is_ordered: bool) -> Result<Rc<Dict>> {
    let map = Rc::new(Dict::new([], is_ordered)?);
    methods::update(&map, arguments).map(|()| map)
}

fn range(arguments: Arguments) -> Result {
    let [first, second, step] = arguments.bind(["start", "stop", "step"])?;
    let range = match second.is_given() {
        true => {
            Range { start: first.integer()?, stop: second.integer()?, step: step.integer_or(1)? }
        }
        false => Range { start: 0, stop: first.integer()?, step: 1 },
    };
    if range.step == 0 {
        fail!("the step of a range cannot be 0");
    } else if range.len() > limits::RANGE {
        fail!("a range has more than the limit of {} items", limits::RANGE);
    }
    Ok(Object::Range(range).into())
}
