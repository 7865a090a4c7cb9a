//! Evaluates expressions.

use super::Activation;
use crate::methods::strings;
use crate::syntax::tree::{CallArguments, Expression, ExpressionKind as Kind, Literal, Operator};
use crate::{Arguments, Dict, Result, Text, Value, fail, format, limits, spend};

/// An expression up to this height fits in the stack space that its statement has already checked
/// for.
const MAX_UNCHECKED_HEIGHT: usize = 8;

impl Activation {
    pub(super) fn evaluate(&self, expression: &Expression) -> Result {
        let evaluate = || spend(limits::STEP).and_then(|()| self.value_of(&expression.kind));
        let value = if expression.height > MAX_UNCHECKED_HEIGHT {
            limits::with_stack(evaluate)
        } else {
            evaluate()
        };
        self.report_difference(expression.line);
        value.map_err(|error| error.at(&self.template.name, expression.line))
    }

    fn evaluate_all(&self, expressions: &[Expression]) -> Result<Vec<Value>> {
        expressions.iter().map(|expression| self.evaluate(expression)).collect()
    }

    fn value_of(&self, kind: &Kind) -> Result {
        let or_undefined = |found: Option<Value>, subject: &Text| {
            found.unwrap_or_else(|| Value::Undefined(subject.clone()))
        };
        Ok(match kind {
            Kind::Literal(literal) => match literal {
                Literal::None => Value::None,
                Literal::Bool(flag) => (*flag).into(),
                Literal::Int(number) => (*number).into(),
                Literal::Big(number) => Value::big(number.clone())?,
                Literal::Float(number) => (*number).into(),
                Literal::Text(text) => text.clone().into(),
            },
            Kind::Variable { variable, subject } => {
                let fallback = || self.context.render.host.fallback(&variable.name);
                or_undefined(self.frame.get(variable.slot).or_else(fallback), subject)
            }
            Kind::List(members) => Value::list(self.evaluate_all(members)?),
            Kind::Tuple(members) => Value::tuple(self.evaluate_all(members)?),
            Kind::Dict(entries) => {
                let entries = entries
                    .iter()
                    .map(|(key, value)| Ok((self.evaluate(key)?, self.evaluate(value)?)));
                Dict::new(entries.collect::<Result<Vec<_>>>()?, false)?.into()
            }
            Kind::Attribute { of, name, subject } => {
                or_undefined(self.evaluate(of)?.attribute_or_item(name)?, subject)
            }
            Kind::Item { of, key, subject } => {
                or_undefined(self.evaluate(of)?.item_or_attribute(&self.evaluate(key)?)?, subject)
            }
            Kind::Slice(of, [start, stop, step]) => {
                let bound = |it: &Option<Expression>| {
                    it.as_ref().map_or(Ok(Value::None), |it| self.evaluate(it))
                };
                self.evaluate(of)?.slice([bound(start)?, bound(stop)?, bound(step)?])?.charged()?
            }
            Kind::Call(function, arguments) => {
                self.evaluate(function)?.call(self.arguments(None, arguments)?)?.charged()?
            }
            Kind::Filter(input, name, arguments) => {
                self.filter(name, self.evaluate(input)?, arguments)?
            }
            Kind::Test(input, name, arguments) => {
                let arguments = self.arguments(Some(self.evaluate(input)?), arguments)?;
                arguments.dialect.test(name)?(arguments)?
            }
            Kind::Not(operand) => (!self.is_truthy(operand)?).into(),
            Kind::Sign { is_minus, operand } => self.evaluate(operand)?.signed(*is_minus)?,
            Kind::Arithmetic(operator, left, right) => {
                let left = self.evaluate(left)?;
                let result = match (operator, self.evaluate(right)?) {
                    (Operator::Modulo, right) => format::modulo(&left, &right)?,
                    (_, right) => left.apply(*operator, &right)?,
                };
                left.release();
                result
            }
            Kind::Concat { parts, is_escaped } => {
                let texts = self
                    .evaluate_all(parts)?
                    .iter()
                    .map(Value::stringified)
                    .collect::<Result<Vec<_>>>()?;
                let is_markup =
                    *is_escaped && texts.iter().any(|text| matches!(text, Value::Markup(_)));
                strings::join(
                    &if is_markup {
                        Value::Markup(Text::default())
                    } else {
                        Text::default().into()
                    },
                    &texts,
                )?
            }
            Kind::Compare(first, rest) => {
                let mut left = self.evaluate(first)?;
                for (comparison, right) in rest {
                    let right = self.evaluate(right)?;
                    if !left.satisfies(*comparison, &right)? {
                        return Ok(false.into());
                    }
                    left = right;
                }
                true.into()
            }
            Kind::And(left, right) | Kind::Or(left, right) => match self.evaluate(left)? {
                left if left.is_true()? == matches!(kind, Kind::Or(..)) => left,
                _ => self.evaluate(right)?,
            },
            Kind::If { test, then, otherwise } => match otherwise {
                _ if self.is_truthy(test)? => self.evaluate(then)?,
                Some(otherwise) => self.evaluate(otherwise)?,
                None => Value::Blank,
            },
        })
    }

    pub(super) fn filter(&self, name: &str, input: Value, arguments: &CallArguments) -> Result {
        let render = &self.context.render;
        if !matches!(name, "default" | "d") {
            input.charge_scan()?;
        }
        let output = render.dialect.filter(name)?(self.arguments(Some(input.clone()), arguments)?)?
            .charged()?;
        render.host.filtered(name, &input, &output).map(|()| output)
    }

    pub(super) fn arguments(
        &self,
        first: Option<Value>,
        written: &CallArguments,
    ) -> Result<Arguments> {
        let positional =
            first.map(Ok).into_iter().chain(written.positional.iter().map(|it| self.evaluate(it)));
        let mut positional = positional.collect::<Result<Vec<_>>>()?;
        if let Some(more) = &written.more_positional {
            positional.extend(self.evaluate(more)?.members()?);
        }
        let named =
            written.named.iter().map(|(name, value)| Ok((name.clone(), self.evaluate(value)?)));
        let mut named = named.collect::<Result<Vec<_>>>()?;
        if let Some(more) = &written.more_named {
            let more = self.evaluate(more)?;
            for (key, value) in
                more.as_dict().ok_or_else(|| more.mismatch("`**` needs a map"))?.iter()
            {
                let (Value::Str(name) | Value::Markup(name)) = key else {
                    fail!("the keys after `**` must be text")
                };
                named.push((name, value));
            }
        }
        spend(named.len() * named.len())?;
        if let Some(place) =
            (1..named.len()).find(|&place| named[..place].iter().any(|it| it.0 == named[place].0))
        {
            fail!("the argument `{}` is given twice", named[place].0);
        }
        Ok(Arguments {
            positional,
            named,
            dialect: self.context.render.dialect,
            autoescape: self.context.autoescape.get(),
            context: self.context.clone(),
        })
    }
}
