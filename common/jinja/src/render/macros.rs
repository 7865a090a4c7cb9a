//! Macros, and the `caller` of a `call` block.

use std::sync::Arc;

use super::{Activation, Output};
use crate::syntax::tree::Macro;
use crate::value::{Callable, RenderObject};
use crate::{Arguments, Dict, Result, Value, fail, nested};

/// A macro and the scope in which it was defined. It sees that scope's values at call time.
pub(crate) struct Closure {
    definition: Arc<Macro>,
    outer: Activation,
}

impl Closure {
    pub(super) fn of(definition: &Arc<Macro>, outer: &Activation) -> Value {
        Value::render_object(Self { definition: definition.clone(), outer: outer.clone() })
    }

    /// Sets the parameters that are given.
    fn bind(&self, run: &Activation, mut arguments: Arguments) -> Result<()> {
        let Macro { name, parameters, caller, kwargs, varargs, .. } = &*self.definition;
        let name = name.as_deref().unwrap_or("caller");
        let mut positional = std::mem::take(&mut arguments.positional).into_iter();
        for (parameter, _) in parameters {
            let given = positional.next().or_else(|| arguments.remove_named(&parameter.name));
            run.frame.set(parameter.slot.index, given);
        }
        if let Some(caller) = caller {
            let given = arguments.remove_named("caller").filter(|it| !matches!(it, Value::None));
            run.store(caller, given.unwrap_or_else(|| Value::Undefined("`caller`".into())), false);
        }
        match (kwargs, arguments.named.first()) {
            (Some(kwargs), _) => {
                let rest = arguments.named.into_iter().map(|(name, value)| (name.into(), value));
                run.store(kwargs, Dict::new(rest, false)?.into(), false);
            }
            (None, Some((unknown, _))) => {
                fail!("the macro `{name}` cannot take the argument `{unknown}`")
            }
            (None, None) => {}
        }
        match varargs {
            Some(varargs) => run.store(varargs, Value::tuple(Vec::from_iter(positional)), false),
            None if positional.len() > 0 => {
                fail!("the macro `{name}` takes at most {} arguments", parameters.len())
            }
            None => {}
        }
        Ok(())
    }
}

impl RenderObject for Closure {
    fn kind(&self) -> &'static str {
        "a macro"
    }

    fn attribute(&self, name: &str) -> Result<Option<Value>> {
        let Macro { name: own, parameters, caller, kwargs, varargs, .. } = &*self.definition;
        Ok(Some(match name {
            "name" => own.clone().map_or(Value::None, Value::Str),
            "arguments" => Value::tuple(Vec::from_iter(
                parameters.iter().map(|(it, _)| it.name.clone().into()),
            )),
            "caller" => caller.is_some().into(),
            "catch_kwargs" => kwargs.is_some().into(),
            "catch_varargs" => varargs.is_some().into(),
            _ => return Ok(None),
        }))
    }

    fn as_callable(&self) -> Option<&dyn Callable> {
        Some(self)
    }
}

impl Callable for Closure {
    fn call(&self, arguments: Arguments) -> Result {
        let Macro { parameters, function, .. } = &*self.definition;
        let (run, autoescape) = (self.outer.inner(function.slots)?, arguments.autoescape);
        self.bind(&run, arguments)?;
        run.enter(&function.body)?;
        let mut output = Output::default();
        nested(|| {
            for (parameter, default) in
                parameters.iter().filter(|(it, _)| run.frame.get(it.slot).is_none())
            {
                let value = match default {
                    Some(default) => run.evaluate(default)?,
                    None => Value::Undefined(format!("the argument `{}`", parameter.name).into()),
                };
                run.store(parameter, value, false);
            }
            run.statements(&function.body.statements, &mut output)
        })?;
        Ok(output.into_value(autoescape))
    }
}
