//! The functions that a rewritten template calls, and the global ones of Jinja and Salt.

use std::cmp::Ordering;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, Tuple, ValueKind};
use minijinja::{Environment, State, Value};

use super::arguments::{Callable, adapt, bind, entries, split};
use super::containers::{Dict, dict, own};
use super::error::{fault, undefined};
use super::filters::data;
use super::{Result, convert, formats};

const FUNCTIONS: &[(&str, Callable)] = &[
    ("__assign", assign),
    ("__compare", compare),
    ("__dict", |state, args| dict(state, args.first().and_then(entries).unwrap_or_default())),
    ("__each", |_, args| match args.first() {
        Some(value) if !value.is_none() => Ok(value.clone()),
        _ => Err(fault("a loop needs a list or a map, and this is None")),
    }),
    ("__load", load),
    ("__mod", remainder),
    ("__own", |state, args| own(state, args.first().cloned().unwrap_or_default())),
    ("__variadic", variadic),
    ("dict", new_dict),
    ("namespace", new_dict),
    ("odict", new_dict),
    ("raise", |_, args| Err(fault(convert::text(bind(args, ["message"])?[0].value()?)))),
    ("zip", |state, args| state.apply_filter("zip", args)),
];

pub(super) fn install(dialect: &mut Environment<'static>) {
    for &(name, function) in FUNCTIONS {
        dialect.add_function(name, adapt(function));
    }
}

fn new_dict(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    let dict = Dict::default();
    dict.update(state, args).map(|()| Value::from_object(dict))
}

fn assign(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    let [owner, name, value] = bind(args, ["owner", "name", "value"])?;
    let owner = owner.value()?.downcast_object_ref::<Dict>();
    let owner = owner.ok_or_else(|| fault("only a namespace has attributes that can be set"))?;
    owner.insert(state, name.or(()), value.or(())).map(Value::from)
}

/// The second half of `import_yaml` and its like.
fn load(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    let [module, format, file] = bind(args, ["module", "format", "file"])?;
    let file = file.text()?;
    data::load(state, format.text()?, &module.value()?.to_string())
        .map_err(|error| fault(format!("in {file}: {}", error.detail().unwrap_or("too large"))))
}

fn compare(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    let [left, operator, right] = args else { return Err(fault("a comparison has two sides")) };
    [left, right].into_iter().try_for_each(|side| convert::weigh(state, side))?;
    let order = order(left, right)?;
    Ok(Value::from(match operator.as_str() {
        Some("<") => order.is_lt(),
        Some("<=") => order.is_le(),
        Some(">") => order.is_gt(),
        _ => order.is_ge(),
    }))
}

/// Python's, but a list goes with a tuple, since Salt's grains that are tuples are lists here.
fn order(left: &Value, right: &Value) -> Result<Ordering> {
    use ValueKind::{Bool, Iterable, Number, Seq, String, Undefined};
    let number =
        |it: &Value| if it.is_number() { it.clone() } else { i64::from(it.is_true()).into() };
    match (left.kind(), right.kind()) {
        (Undefined, _) => Err(undefined(left)),
        (_, Undefined) => Err(undefined(right)),
        (Number | Bool, Number | Bool) => Ok(number(left).cmp(&number(right))),
        (String, String) => Ok(left.as_str().cmp(&right.as_str())),
        (Seq | Iterable, Seq | Iterable) => {
            let [left, right] = [left.try_iter()?, right.try_iter()?].map(Vec::from_iter);
            let first = left.iter().zip(&right).find(|(a, b)| a != b);
            first.map_or(Ok(left.len().cmp(&right.len())), |(a, b)| order(a, b))
        }
        (a, b) => Err(fault(format!("values of the kinds {a} and {b} cannot be ordered"))),
    }
}

fn remainder(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    let [left, right] = bind(args, ["the left of %", "the right of %"])?;
    let (left, right) = (left.value()?, right.value()?);
    if let Some(pattern) = left.as_str() {
        let one = std::slice::from_ref(right);
        let values = right.downcast_object_ref::<Tuple>().map_or(one, |values| values);
        return formats::percent(state, pattern, values);
    }
    // The result has the sign of the divisor.
    let by_zero = || fault("division by zero");
    if left.is_integer() && right.is_integer() {
        let (a, b) = (i128::try_from(left.clone())?, i128::try_from(right.clone())?);
        let rest = a.checked_rem(b).ok_or_else(by_zero)?;
        return Ok(Value::from(if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest }));
    }
    let (a, b) = (f64::try_from(left.clone())?, f64::try_from(right.clone())?);
    let rest = (b != 0.0).then(|| a % b).ok_or_else(by_zero)?;
    Ok(Value::from(if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest }))
}

fn variadic(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    let [inner, extra] = bind(args, ["macro", "extra"])?;
    let (inner, extra) = (inner.value()?.clone(), extra.members(state)?);
    // Wrappers must not pile up without bound, and only the engine's macros have `arguments`.
    let declared = inner.get_attr("arguments")?.try_iter()?.filter(|name| !extra.contains(name));
    let declared = Vec::from_iter(declared);
    if inner.downcast_object_ref::<Dict>().is_some() || inner.get_attr("caller")?.is_undefined() {
        return Err(fault("this is not a macro"));
    }
    let takes = |name: &str| extra.contains(&name.into());
    let (varargs, kwargs) = (takes("varargs"), takes("kwargs"));
    Ok(Value::from_object(Variadic { inner, declared, varargs, kwargs }))
}

/// A macro that is handed the arguments that it does not declare.
#[derive(Debug)]
struct Variadic {
    inner: Value,
    declared: Vec<Value>,
    varargs: bool,
    kwargs: bool,
}

impl Object for Variadic {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, state: &mut State<'_, '_>, args: &[Value]) -> Result {
        let (positional, named) = split(args);
        let (positional, rest) = positional.split_at(self.declared.len().min(positional.len()));
        let (mut named, others): (Vec<_>, _) = named.into_iter().partition(|(name, _)| {
            !self.kwargs || self.declared.contains(name) || name.as_str() == Some("caller")
        });
        if self.varargs {
            named.push(("varargs".into(), own(state, Tuple::from(rest).into())?));
        } else if !rest.is_empty() {
            return Err(minijinja::ErrorKind::TooManyArguments.into());
        }
        if self.kwargs {
            named.push(("kwargs".into(), dict(state, others)?));
        }
        let named =
            Kwargs::from_iter(named.into_iter().map(|(name, value)| (name.to_string(), value)));
        self.inner.call(state, &[positional, &[named.into()]].concat())
    }
}
