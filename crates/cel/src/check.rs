//! Checks a parsed expression, and resolves its variables, fields, macros and functions.

use std::collections::HashMap;

use cel::IdedExpr as Parsed;
use cel::common::ast::{self, CallExpr, EntryExpr, LiteralValue, operators};
use itertools::Itertools;

use super::library::{self, Function, Signatures, Style};
use super::{DEFINITIONS_ALLOWANCE, MAX_CONTAINERS, MAX_NESTING, Type, types};
use crate::formats::{Pattern, Patterns};

pub enum Expr {
    Literal(LiteralValue),
    Pattern(Pattern),
    TypeName(&'static str),
    /// By its position on the stack of variables, where those of the environment come first.
    Variable(usize),
    /// By its position among the definitions of the environment.
    Defined(usize, Access),
    Member(Box<Expr>, Box<Expr>, Access),
    List(Vec<Element>),
    Map(Vec<(Expr, Element)>),
    /// With the value that short-circuits it: false for `&&`, true for `||`.
    Logic(bool, Box<[Expr; 2]>),
    Conditional(Box<[Expr; 3]>),
    /// The value in an optional, or the optional itself, unless it is empty.
    Fallback {
        unwrap: bool,
        operands: Box<[Expr; 2]>,
    },
    Comprehension(Box<Comprehension>),
    Call(Function, Vec<Expr>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Required,
    Optional,
    Presence,
}

pub struct Element {
    pub value: Expr,
    /// Written with `?`: an optional, which is left out if it is empty.
    pub optional: bool,
}

pub struct Comprehension {
    pub accumulator: Accumulator,
    pub range: Expr,
    /// Whether it has a variable for the index or key, besides that for the value.
    pub has_two_variables: bool,
    pub filter: Option<Expr>,
    pub body: Expr,
}

/// What a comprehension makes of the values of its body.
#[derive(Clone, Copy, PartialEq)]
pub enum Accumulator {
    All,
    Any,
    One,
    List,
    Map,
    Entries,
    Optional,
    FlatOptional,
}

type Checked = Result<(Expr, Type), String>;

#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub of: Type,
    pub is_used: bool,
}

impl Variable {
    pub fn new(name: &str, of: Type) -> Self {
        Self { name: name.into(), of, is_used: false }
    }
}

/// A name that stands for the value of another expression.
pub struct Definition {
    pub index: usize,
    pub of: Type,
    pub extent: Extent,
}

/// How deep an evaluation can recurse, and how deep a value it can build, with the definitions that it reads.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    depth: u16,
    containers: u16,
}

pub struct Checker<'a> {
    /// Those of the environment, and then those of the enclosing comprehensions.
    pub variables: Vec<Variable>,
    /// How many of the variables are the environment's.
    globals: usize,
    definitions: &'a HashMap<String, Definition>,
    functions: &'a Signatures,
    patterns: &'a mut Patterns,
    depth: u16,
    containers: u16,
    /// The greatest depth so far, and the most containers of any definition that was read.
    reached: Extent,
}

impl<'a> Checker<'a> {
    pub fn new(
        variables: Vec<Variable>,
        definitions: &'a HashMap<String, Definition>,
        functions: &'a Signatures,
        patterns: &'a mut Patterns,
    ) -> Self {
        let (globals, reached) = (variables.len(), Extent::default());
        Self { variables, globals, definitions, functions, patterns, depth: 0, containers: 0, reached }
    }

    /// The extent of the expression that was checked, unless that is too great.
    pub fn extent(&self) -> Result<Extent, String> {
        let extent = Extent { containers: self.containers + self.reached.containers, ..self.reached };
        let fits = extent.depth <= DEFINITIONS_ALLOWANCE * MAX_NESTING
            && extent.containers <= DEFINITIONS_ALLOWANCE * MAX_CONTAINERS;
        fits.then_some(extent)
            .ok_or_else(|| "the expression and the variables that it reads nest too deep".into())
    }

    pub fn check(&mut self, parsed: &Parsed) -> Checked {
        if self.depth == MAX_NESTING {
            return Err(format!("the expression nests more than {MAX_NESTING} deep"));
        }
        self.depth += 1;
        self.reached.depth = self.reached.depth.max(self.depth);
        let (expr, found) = self.check_here(parsed)?;
        self.depth -= 1;
        let is_read = matches!(
            expr,
            Expr::Variable(_) | Expr::Defined(_, Access::Required) | Expr::Member(_, _, Access::Required)
        );
        self.containers +=
            u16::from(!is_read && matches!(found, Type::List(..) | Type::Map(..) | Type::Optional(_)));
        if self.containers > MAX_CONTAINERS {
            return Err(format!(
                "the expression builds more than {MAX_CONTAINERS} lists, maps and optionals"
            ));
        }
        Ok((expr, found))
    }

    fn check_here(&mut self, parsed: &Parsed) -> Checked {
        if let Some(name) = self.global_name(parsed).and_then(|name| library::type_named(&name)) {
            return Ok((Expr::TypeName(name), Type::Name));
        }
        match &parsed.expr {
            ast::Expr::Literal(literal) => Ok((Expr::Literal(literal.clone()), type_of(literal))),
            ast::Expr::Ident(name) => self.variable(name),
            ast::Expr::Select(select) => self.field(&select.operand, &select.field, Access::Required),
            ast::Expr::List(list) => self.list(list),
            ast::Expr::Map(map) => self.map(map),
            ast::Expr::Call(call) => self.call(call),
            _ => Err("messages cannot be constructed in a rule".into()),
        }
    }

    fn check_as(&mut self, parsed: &Parsed, wanted: &Type) -> Result<Expr, String> {
        let (expr, found) = self.check(parsed)?;
        found
            .join(wanted)
            .map(|_| expr)
            .ok_or_else(|| format!("expected type '{wanted}' but found '{found}'"))
    }

    fn slot(&self, name: &str) -> Option<usize> {
        self.variables.iter().rposition(|variable| variable.name == name)
    }

    fn variable(&mut self, name: &str) -> Checked {
        let slot = self.slot(name).ok_or_else(|| format!("undeclared reference to '{name}'"))?;
        self.variables[slot].is_used = true;
        Ok((Expr::Variable(slot), self.variables[slot].of.clone()))
    }

    /// The dotted name that an expression spells, unless it starts with a variable.
    fn global_name(&self, parsed: &Parsed) -> Option<String> {
        match &parsed.expr {
            ast::Expr::Ident(name) if self.slot(name).is_none() => Some(name.clone()),
            ast::Expr::Select(select) => {
                Some(format!("{}.{}", self.global_name(&select.operand)?, select.field))
            }
            _ => None,
        }
    }

    /// What the environment declares under the whole name `operand.field`, unless a loop's variable hides it.
    fn qualified(&mut self, operand: &Parsed, field: &str, access: Access) -> Option<Checked> {
        let ast::Expr::Ident(prefix) = &operand.expr else { return None };
        self.slot(prefix).filter(|slot| *slot < self.globals)?;
        let name = format!("{prefix}.{field}");
        let Some(Definition { index, of, extent }) = self.definitions.get(&name) else {
            return (access == Access::Required && self.slot(&name).is_some()).then(|| self.variable(&name));
        };
        self.reached.depth = self.reached.depth.max(self.depth + 1 + extent.depth);
        self.reached.containers = self.reached.containers.max(extent.containers);
        Some(Ok((Expr::Defined(*index, access), access.applied(&Type::Dyn, of.clone()))))
    }

    fn field(&mut self, operand: &Parsed, name: &str, access: Access) -> Checked {
        if let Some(qualified) = self.qualified(operand, name, access) {
            return qualified;
        }
        let (operand, outer) = self.check(operand)?;
        let (key, found) = match unwrapped(&outer) {
            Type::Object(fields) => {
                let property = types::unescape(name);
                let found = fields.get(&property).ok_or_else(|| format!("undefined field '{name}'"))?;
                (property, found.clone())
            }
            Type::Map(_, value) => (name.to_owned(), (**value).clone()),
            Type::Dyn => (name.to_owned(), Type::Dyn),
            other => return Err(format!("type '{other}' does not support field selection")),
        };
        let key = Expr::Literal(LiteralValue::String(key.into()));
        Ok((Expr::Member(operand.into(), key.into(), access), access.applied(&outer, found)))
    }

    fn index(&mut self, operand: &Parsed, key: &Parsed, access: Access) -> Checked {
        let (operand, outer) = self.check(operand)?;
        let (wanted, found) = match unwrapped(&outer) {
            Type::List(item, _) => (&Type::Int, &**item),
            Type::Map(key, value) => (&**key, &**value),
            Type::Dyn => (&Type::Dyn, &Type::Dyn),
            other => return Err(format!("type '{other}' cannot be indexed")),
        };
        let member = Expr::Member(operand.into(), self.check_as(key, wanted)?.into(), access);
        Ok((member, access.applied(&outer, found.clone())))
    }

    fn element(
        &mut self,
        parsed: &Parsed,
        optional: bool,
        seen: &mut Option<Type>,
    ) -> Result<Element, String> {
        let (value, found) = self.check(parsed)?;
        let found = if optional { unwrapped(&found) } else { &found };
        *seen = Some(seen.as_ref().unwrap_or(found).join(found).unwrap_or(Type::Dyn));
        Ok(Element { value, optional })
    }

    fn list(&mut self, list: &ast::ListExpr) -> Checked {
        let (mut elements, mut item) = (Vec::new(), None);
        for (index, parsed) in list.elements.iter().enumerate() {
            elements.push(self.element(
                parsed,
                list.optional_indices.binary_search(&index).is_ok(),
                &mut item,
            )?);
        }
        Ok((Expr::List(elements), Type::list(item.unwrap_or(Type::Dyn))))
    }

    fn map(&mut self, map: &ast::MapExpr) -> Checked {
        let (mut entries, mut key, mut value) = (Vec::new(), None, None);
        for entry in &map.entries {
            let EntryExpr::MapEntry(entry) = &entry.expr else { return Err("expected a map entry".into()) };
            let name = self.element(&entry.key, false, &mut key)?.value;
            entries.push((name, self.element(&entry.value, entry.optional, &mut value)?));
        }
        let key = key.unwrap_or(Type::Dyn);
        if !matches!(key, Type::Bool | Type::Int | Type::Uint | Type::String | Type::Dyn) {
            return Err(format!("a map cannot have keys of type '{key}'"));
        }
        Ok((Expr::Map(entries), Type::map(key, value.unwrap_or(Type::Dyn))))
    }

    fn call(&mut self, call: &CallExpr) -> Checked {
        let name = call.func_name.as_str();
        if let Some(target) = &call.target {
            return match self.global_name(target) {
                Some(library) => self.function(&format!("{library}.{name}"), None, &call.args),
                None => self.method(target, name, &call.args),
            };
        }
        match (name, &call.args[..]) {
            (operators::HAS, [Parsed { expr: ast::Expr::Select(select), .. }]) => {
                self.field(&select.operand, &select.field, Access::Presence)
            }
            (
                operators::OPT_SELECT,
                [operand, Parsed { expr: ast::Expr::Literal(LiteralValue::String(name)), .. }],
            ) => self.field(operand, name, Access::Optional),
            (operators::INDEX, [operand, key]) => self.index(operand, key, Access::Required),
            (operators::OPT_INDEX, [operand, key]) => self.index(operand, key, Access::Optional),
            (operators::LOGICAL_AND | operators::LOGICAL_OR, [left, right]) => {
                let operands = [self.check_as(left, &Type::Bool)?, self.check_as(right, &Type::Bool)?];
                Ok((Expr::Logic(name == operators::LOGICAL_OR, operands.into()), Type::Bool))
            }
            (operators::CONDITIONAL, [condition, yes, no]) => self.conditional(condition, yes, no),
            _ => self.function(name, None, &call.args),
        }
    }

    fn conditional(&mut self, condition: &Parsed, yes: &Parsed, no: &Parsed) -> Checked {
        let condition = self.check_as(condition, &Type::Bool)?;
        let ((yes, a), (no, b)) = (self.check(yes)?, self.check(no)?);
        let found = a.join(&b).ok_or_else(|| format!("the branches of '?:' differ: '{a}' and '{b}'"))?;
        Ok((Expr::Conditional([condition, yes, no].into()), found))
    }

    fn method(&mut self, target: &Parsed, name: &str, arguments: &[Parsed]) -> Checked {
        let (accumulator, names) = match (name, arguments) {
            ("or" | "orValue", [fallback]) => return self.fallback(target, fallback, name == "orValue"),
            ("filter", [item, condition]) => {
                return self.comprehension(Accumulator::List, target, &arguments[..1], Some(condition), item);
            }
            ("all", [_, _] | [_, _, _]) => (Accumulator::All, arguments.len() - 1),
            ("exists", [_, _] | [_, _, _]) => (Accumulator::Any, arguments.len() - 1),
            ("exists_one" | "existsOne", [_, _] | [_, _, _]) => (Accumulator::One, arguments.len() - 1),
            ("map", [_, _] | [_, _, _]) => (Accumulator::List, 1),
            ("transformList", [_, _, _] | [_, _, _, _]) => (Accumulator::List, 2),
            ("transformMap", [_, _, _] | [_, _, _, _]) => (Accumulator::Map, 2),
            ("transformMapEntry", [_, _, _] | [_, _, _, _]) => (Accumulator::Entries, 2),
            ("optMap", [_, _]) => (Accumulator::Optional, 1),
            ("optFlatMap", [_, _]) => (Accumulator::FlatOptional, 1),
            _ => return self.function(name, Some(target), arguments),
        };
        let (body, head) = arguments.split_last().expect("every macro has arguments");
        self.comprehension(accumulator, target, &head[..names], head.get(names), body)
    }

    fn fallback(&mut self, target: &Parsed, fallback: &Parsed, unwrap: bool) -> Checked {
        let ((first, held), (second, other)) = (self.check(target)?, self.check(fallback)?);
        let is_optional = matches!(held, Type::Optional(_) | Type::Dyn);
        let found = if unwrap { unwrapped(&held) } else { &held }.join(&other).filter(|_| is_optional);
        let found = found.ok_or_else(|| format!("'{other}' cannot stand in for an empty '{held}'"))?;
        Ok((Expr::Fallback { unwrap, operands: [first, second].into() }, found))
    }

    fn comprehension(
        &mut self,
        accumulator: Accumulator,
        range: &Parsed,
        names: &[Parsed],
        filter: Option<&Parsed>,
        body: &Parsed,
    ) -> Checked {
        let (range, over) = self.check(range)?;
        let has_two_variables = names.len() == 2;
        let declared = accumulator.variables(&over, has_two_variables)?;
        let outside = self.variables.len();
        for (name, of) in names.iter().zip(&declared) {
            let ast::Expr::Ident(name) = &name.expr else {
                return Err("argument must be a simple name".into());
            };
            self.variables.push(Variable::new(name, of.clone()));
        }
        let filter = filter.map(|filter| self.check_as(filter, &Type::Bool)).transpose()?;
        let (body, yielded) = self.check(body)?;
        self.variables.truncate(outside);
        let found = accumulator.result(&declared[0], yielded)?;
        Ok((
            Expr::Comprehension(Comprehension { accumulator, range, has_two_variables, filter, body }.into()),
            found,
        ))
    }

    fn function(&mut self, name: &str, target: Option<&Parsed>, arguments: &[Parsed]) -> Checked {
        let (mut arguments, types): (Vec<_>, Vec<_>) = target
            .into_iter()
            .chain(arguments)
            .map(|argument| self.check(argument))
            .try_collect::<_, Vec<_>, _>()?
            .into_iter()
            .unzip();
        let style = if target.is_some() { Style::Method } else { Style::Global };
        let (function, found) = self.functions.resolve(name, style, &types)?;
        match (name, &mut arguments[..]) {
            ("matches" | "find" | "findAll", [_, pattern, ..]) => {
                if let Expr::Literal(LiteralValue::String(source)) = pattern {
                    *pattern = Expr::Pattern(self.patterns.compile(source)?);
                }
            }
            ("duration" | "timestamp", [Expr::Literal(LiteralValue::String(text))]) => {
                function.check_literal(text)?
            }
            ("sum", _) => arguments.push(zero_of(&found, self.functions)?),
            _ => {}
        }
        Ok((Expr::Call(function, arguments), found))
    }
}

impl Access {
    /// The type of reading a `member` of `outer` in this way.
    fn applied(self, outer: &Type, member: Type) -> Type {
        match (self, outer) {
            (Self::Presence, _) => Type::Bool,
            (Self::Optional, _) | (_, Type::Optional(_)) => Type::optional(member),
            _ => member,
        }
    }
}

impl Accumulator {
    /// The types of the variables of a loop over `range`.
    fn variables(self, range: &Type, has_two_variables: bool) -> Result<Vec<Type>, String> {
        let of_optional = matches!(self, Self::Optional | Self::FlatOptional);
        Ok(match range {
            Type::Dyn => vec![Type::Dyn, Type::Dyn],
            Type::Optional(inner) if of_optional => vec![(**inner).clone()],
            _ if of_optional => return Err(format!("expected an optional but found '{range}'")),
            Type::List(item, _) if has_two_variables => vec![Type::Int, (**item).clone()],
            Type::List(item, _) => vec![(**item).clone()],
            Type::Map(key, value) => vec![(**key).clone(), (**value).clone()],
            _ => return Err(format!("expression of type '{range}' cannot be the range of a comprehension")),
        })
    }

    fn result(self, key: &Type, body: Type) -> Result<Type, String> {
        match (self, body) {
            (Self::All | Self::Any | Self::One, Type::Bool | Type::Dyn) => Ok(Type::Bool),
            (Self::List, body) => Ok(Type::list(body)),
            (Self::Map, body) => Ok(Type::map(key.clone(), body)),
            (Self::Optional, body) => Ok(Type::optional(body)),
            (Self::Entries, body @ (Type::Map(..) | Type::Dyn)) => Ok(body),
            (Self::FlatOptional, body @ (Type::Optional(_) | Type::Dyn)) => Ok(body),
            (_, body) => Err(format!("the body of this comprehension cannot be of type '{body}'")),
        }
    }
}

/// The sum of no values.
fn zero_of(summable: &Type, functions: &Signatures) -> Result<Expr, String> {
    let conversion = match summable {
        Type::Uint => "uint",
        Type::Double => "double",
        Type::Duration => "duration",
        _ => "int",
    };
    let (function, _) = functions.resolve(conversion, Style::Global, &[Type::String])?;
    Ok(Expr::Call(function, vec![Expr::Literal(LiteralValue::String("0".to_owned().into()))]))
}

fn unwrapped(of: &Type) -> &Type {
    if let Type::Optional(inner) = of { inner } else { of }
}

fn type_of(literal: &LiteralValue) -> Type {
    match literal {
        LiteralValue::Null => Type::Null,
        LiteralValue::Boolean(_) => Type::Bool,
        LiteralValue::Int(_) => Type::Int,
        LiteralValue::UInt(_) => Type::Uint,
        LiteralValue::Double(_) => Type::Double,
        LiteralValue::String(_) => Type::String,
        LiteralValue::Bytes(_) => Type::Bytes,
    }
}
