//! The syntax tree. The parser leaves slots and scopes empty, and `scopes` fills them in.

use std::sync::Arc;

use num_bigint::BigInt;

use crate::Text;

/// Code that gets a new frame of variables on each call: a file, a block, a macro, a recursive
/// loop, or a loop's condition.
#[derive(Default)]
pub(crate) struct Function {
    pub(crate) slots: usize,
    pub(crate) body: Body,
}

/// Statements with their own scope.
#[derive(Default)]
pub(crate) struct Body {
    /// The initial value of each slot in the scope.
    pub(crate) scope: Vec<(usize, SlotInit)>,
    pub(crate) statements: Vec<Statement>,
}

#[derive(Clone)]
pub(crate) enum SlotInit {
    /// Set by the statement that owns the scope.
    Parameter,
    Empty,
    /// Copied from the enclosing scope's variable.
    Copy(Slot),
    /// Looked up in the template's context.
    Lookup(Text),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Slot {
    /// How many frames outward the variable is.
    pub(crate) up: usize,
    pub(crate) index: usize,
}

pub(crate) struct Variable {
    pub(crate) name: Text,
    pub(crate) slot: Slot,
    /// It belongs to the file's outermost scope.
    pub(crate) is_top_level: bool,
}

impl From<&str> for Variable {
    fn from(name: &str) -> Self {
        Self { name: name.into(), slot: Slot::default(), is_top_level: false }
    }
}

pub(crate) enum Target {
    Variable(Variable),
    /// `namespace.attribute`
    Attribute(Variable, Text),
    Tuple(Vec<Target>),
}

pub(crate) struct Statement {
    pub(crate) kind: StatementKind,
    pub(crate) line: u32,
}

pub(crate) enum StatementKind {
    Text(String),
    Print {
        value: Expression,
        is_escaped: bool,
    },
    Do(Expression),
    If {
        branches: Vec<(Expression, Vec<Statement>)>,
        otherwise: Vec<Statement>,
    },
    /// Statements without a scope of their own.
    Group(Vec<Statement>),
    For(Arc<For>),
    Break,
    Continue,
    Set(Target, Expression),
    SetBlock(Target, FilteredBody),
    FilterBlock(FilteredBody),
    With(Vec<(Target, Expression)>, Body),
    Autoescape(bool, Body),
    Macro(Variable, Arc<Macro>),
    /// The expression is a call.
    CallBlock(Expression, Arc<Macro>),
    Include {
        file: File,
        ignores_missing: bool,
    },
    Import(File, Variable),
    FromImport(File, Vec<(Text, Variable)>),
    Extends(Expression),
    /// `locals` is set for a `scoped` block.
    Block {
        name: Text,
        locals: Option<Locals>,
        is_required: bool,
        is_top_level: bool,
    },
}

/// The assigned variables that are in scope at a statement.
pub(crate) type Locals = Vec<(Text, Slot)>;

pub(crate) struct File {
    pub(crate) name: Expression,
    /// `None` without context.
    pub(crate) locals: Option<Locals>,
}

pub(crate) struct FilteredBody {
    pub(crate) filters: Vec<(Text, CallArguments)>,
    pub(crate) body: Body,
    pub(crate) is_escaped: bool,
}

pub(crate) struct For {
    pub(crate) target: Target,
    pub(crate) over: Expression,
    pub(crate) condition: Option<LoopCondition>,
    /// `loop`, if the body needs it.
    pub(crate) state: Option<Variable>,
    pub(crate) body: Body,
    pub(crate) otherwise: Body,
    /// If it is recursive, the size of its frame.
    pub(crate) recursive_slots: Option<usize>,
}

pub(crate) struct LoopCondition {
    pub(crate) target: Target,
    pub(crate) test: Expression,
    /// The condition's frame. Its body has no statements.
    pub(crate) function: Function,
}

pub(crate) struct Macro {
    pub(crate) name: Option<Text>,
    /// Each parameter with its default value.
    pub(crate) parameters: Vec<(Variable, Option<Expression>)>,
    pub(crate) caller: Option<Variable>,
    pub(crate) kwargs: Option<Variable>,
    pub(crate) varargs: Option<Variable>,
    pub(crate) function: Function,
}

pub(crate) struct Block {
    pub(crate) name: Text,
    pub(crate) function: Function,
    /// Whether its first slots are `self`, and then `super`.
    pub(crate) uses_self: bool,
    pub(crate) uses_super: bool,
}

pub(crate) struct Expression {
    pub(crate) kind: Box<ExpressionKind>,
    pub(crate) line: u32,
    /// The height of this subtree.
    pub(crate) height: usize,
}

/// A `subject` is the text that an error uses for the value if it is undefined.
pub(crate) enum ExpressionKind {
    Literal(Literal),
    Variable { variable: Variable, subject: Text },
    List(Vec<Expression>),
    Tuple(Vec<Expression>),
    Dict(Vec<(Expression, Expression)>),
    Attribute { of: Expression, name: Text, subject: Text },
    Item { of: Expression, key: Expression, subject: Text },
    Slice(Expression, [Option<Expression>; 3]),
    Call(Expression, CallArguments),
    Filter(Expression, Text, CallArguments),
    Test(Expression, Text, CallArguments),
    Not(Expression),
    Sign { is_minus: bool, operand: Expression },
    Arithmetic(Operator, Expression, Expression),
    Concat { parts: Vec<Expression>, is_escaped: bool },
    Compare(Expression, Vec<(Comparison, Expression)>),
    And(Expression, Expression),
    Or(Expression, Expression),
    If { test: Expression, then: Expression, otherwise: Option<Expression> },
}

pub(crate) enum Literal {
    None,
    Bool(bool),
    Int(i64),
    Big(BigInt),
    Float(f64),
    Text(Text),
}

#[derive(Default)]
pub(crate) struct CallArguments {
    pub(crate) positional: Vec<Expression>,
    /// `*list`
    pub(crate) more_positional: Option<Expression>,
    pub(crate) named: Vec<(Text, Expression)>,
    /// `**map`
    pub(crate) more_named: Option<Expression>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Modulo,
    Power,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    NotIn,
}

impl CallArguments {
    pub(crate) fn each(&mut self, visit: &mut dyn FnMut(&mut Expression)) {
        let named = self.named.iter_mut().map(|(_, value)| value);
        let more = self.more_positional.iter_mut().chain(&mut self.more_named);
        self.positional.iter_mut().chain(named).chain(more).for_each(visit);
    }
}

impl ExpressionKind {
    pub(crate) fn each_child(&mut self, visit: &mut dyn FnMut(&mut Expression)) {
        match self {
            Self::Literal(_) | Self::Variable { .. } => {}
            Self::List(all) | Self::Tuple(all) | Self::Concat { parts: all, .. } => {
                all.iter_mut().for_each(visit);
            }
            Self::Dict(entries) => {
                entries.iter_mut().flat_map(|(key, value)| [key, value]).for_each(visit);
            }
            Self::Attribute { of: only, .. }
            | Self::Not(only)
            | Self::Sign { operand: only, .. } => {
                visit(only);
            }
            Self::Item { of: left, key: right, .. }
            | Self::Arithmetic(_, left, right)
            | Self::And(left, right)
            | Self::Or(left, right) => [left, right].into_iter().for_each(visit),
            Self::Slice(of, bounds) => {
                [of].into_iter().chain(bounds.iter_mut().flatten()).for_each(visit)
            }
            Self::Call(first, arguments)
            | Self::Filter(first, _, arguments)
            | Self::Test(first, _, arguments) => {
                visit(first);
                arguments.each(visit);
            }
            Self::Compare(first, rest) => {
                [first].into_iter().chain(rest.iter_mut().map(|(_, it)| it)).for_each(visit);
            }
            Self::If { test, then, otherwise } => {
                [test, then].into_iter().chain(otherwise).for_each(visit);
            }
        }
    }

    pub(crate) fn as_text(&self) -> Option<&Text> {
        if let Self::Literal(Literal::Text(text)) = self { Some(text) } else { None }
    }
}
