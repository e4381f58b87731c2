use std::rc::Rc;

use flyball_api::document;
use serde_json::{Value, json};

use super::*;

fn object_type() -> Type {
    let fields = [
        ("count", Type::Int),
        ("ratio", Type::Double),
        ("text", Type::String),
        ("absent", Type::String),
        ("a-b", Type::Bool),
        ("namespace", Type::String),
        ("port", Type::Dyn),
        ("wait", Type::Duration),
        ("at", Type::Timestamp),
        ("blob", Type::Bytes),
        ("list", Type::list(Type::Int)),
        ("set", Type::List(Type::Int.into(), ListType::Set)),
        ("map", Type::map(Type::String, Type::String)),
    ];
    Type::Object(Fields::from(fields.map(|(name, of)| (name.to_owned(), of))).into())
}

const OBJECT: &str = "{count: 3, ratio: 2, text: héllo, a-b: true, namespace: ns, port: 80, wait: 90m,
    at: '2024-03-05T10:00:00Z', blob: YQ==, list: [1, 2, 3], set: [1, 2], map: {a: x, b: z}}";

const TRUE: &str = r#"
self.count + 1 == 4 && self.count / 2 == 1 && self.count % 2 == 1 && -self.count < 0
self.ratio / 4.0 == 0.5 && self.ratio < self.count && 1u < self.count
self.a__dash__b && self.__namespace__ == self.namespace && has(self.text) && !has(self.absent)
type(self.port) == int && self.port == 80 && type(self.text) == string
self.absent == 'x' || true
!(self.absent == 'x' && false)
self.wait > duration('1h') && self.wait.getMinutes() == 90 && string(self.wait) == '5400s'
self.at + self.wait == timestamp('2024-03-05T11:30:00Z') && self.at.getMonth() == 2 && self.at.getHours('+02:00') == 12
self.blob == b'a' && string(self.blob) == 'a' && int('12') == 12 && double(self.count) == 3.0
self.list.all(n, n > 0) && self.list.exists(n, n == 2) && self.list.exists_one(n, n > 2)
self.list.map(n, n * 2) == [2, 4, 6] && self.list.filter(n, n > 1) == [2, 3] && self.list.map(n, n > 2, n) == [3]
self.list.all(i, n, n == i + 1) && self.map.exists(k, v, k == 'a' && v == 'x') && self.map.all(k, k in self.map)
self.map.transformMap(k, v, k + v) == {'a': 'ax', 'b': 'bz'} && self.map.transformMapEntry(k, v, {v: k}).x == 'a'
self.list.isSorted() && self.list.sum() == 6 && self.list.max() == 3 && self.list.indexOf(2) == 1 && 2 in self.list
self.set == [2, 1] && self.list != [3, 2, 1] && size(self.set + [2, 3]) == 3 && size(self.list + [3]) == 4
sets.contains(self.list, self.set) && sets.intersects([1], self.set) && !sets.equivalent(self.list, self.set)
self.text.size() == 5 && self.text.substring(1, 3) == 'él' && self.text.charAt(1) == 'é' && self.text.lastIndexOf('l') == 3
'a,b,c'.split(',', 2) == ['a', 'b,c'] && 'ab'.split('').join('-') == 'a-b' && ' A '.trim().lowerAscii() == 'a'
'aaa'.replace('a', 'b', 2) == 'bba' && '%s: %d, %.1f'.format(['a', 1, 0.25 + 1.0 / 4.0]) == 'a: 1, 0.5'
'a1b22'.matches('^[a-z]\\d') && 'a1b22'.find('[0-9]+') == '1' && 'a1b22'.findAll('[0-9]+') == ['1', '22'] && self.text.matches(self.text)
!has(dyn(null).a) && !has(self.port.a) && dyn(null).?a.b.orValue(1) == 1 && !optional.of(self.port).a.hasValue()
self.?absent.orValue('none') == 'none' && self.map[?'a'].value() == 'x' && !self.list[?7].hasValue()
self.?text.optMap(t, t.size()) == optional.of(5) && [?self.?absent, ?self.?text].size() == 1
isURL('/a') && !isURL('a') && url('https://[::1]:80/a b?k=1&k=2').getHostname() == '::1'
url('https://a.io/a b').getEscapedPath() == '/a%20b' && url('https://a.io/?k=1&k=2').getQuery() == {'k': ['1', '2']}
isIP('::1') && !isIP('01.2.3.4') && ip('10.0.0.1').family() == 4 && !ip.isCanonical('2001:DB8::1')
cidr('10.0.0.0/8').containsIP('10.1.2.3') && cidr('10.1.0.1/16').masked() == cidr('10.1.0.0/16') && !isCIDR('10.0.0.0')
quantity('1Gi').isGreaterThan(quantity('1G')) && quantity('500m').add(1) == quantity('1.5') && !isQuantity('1K')
sign(quantity('-1')) == -1 && quantity('2k').asInteger() == 2000
semver('1.2.3').isLessThan(semver('1.10.0')) && isSemver('v1.2', true) && !isSemver('1.2')
!format.dns1123Label().validate('a-b').hasValue() && format.named('uuid').value().validate('x').hasValue()
"#;

/// Edge cases, each of which is true on Kubernetes 1.34.
const EDGE_CASES: &str = r#"
!isURL('http://#part') && !isURL('http://a#b') && isURL('http://a/#b') && isURL('*') && !isURL('http://[a]')
url('//a:1/b').getPort() == '1' && url('http://%c3%bc.de').getHost() == 'ü.de' && url('HTTP://a/ b') == url('http://a/%20b')
url('/%2f b!').getEscapedPath() == '//%20b%21' && url('/%2f!').getEscapedPath() == '/%2f!'
url('/?a=1;b=2&c=%zz&d=+&e').getQuery() == {'d': [' '], 'e': ['']}
!isCIDR('1.0.0.0/08') && isCIDR('1.0.0.0/0') && !isQuantity(' 1')
['1', '1.5k', '1e3', '1Ti'].all(q, quantity(q).isInteger()) && !quantity('1.5').add(quantity('500m')).isInteger()
['1.0', '1000m', '1.5Ki', '1Pi', '10E'].all(q, !quantity(q).isInteger())
!isSemver('1.2-a', true) && isSemver('v01.02.03-a', true) && !isSemver('1.2.3-99999999999999999999')
string(1e6) == '1e+06' && string(100000.0) == '100000' && string(1.5e-7) == '1.5e-07' && string(1.0 / 0.0) == '+Inf'
'%f %.0f %e'.format([1234.5678, 1e5, 1.5e-7]) == '1,234.567800 100,000 1.500000×10⁻⁰⁷'
'%s %s'.format([[dyn(0.5), dyn(b'a'), dyn(duration('1s'))], {2: 1, 10: 2}]) == '[0.500000, b"a", duration("1s")] {10:2, 2:1}'
strings.quote('\a\v') == '"\\a\\v"'
timestamp('9999-12-31T23:59:59Z') > timestamp('9999-12-31T00:00:00Z') && timestamp(253402300799).getHours() == 23
string(timestamp('2024-01-01T00:00:00.50+01:00')) == '2024-01-01T00:00:00.5+01:00' && int(timestamp('1969-12-31T23:59:59.5Z')) == -1
self.at.getHours('1:00') == 11 && self.at.getMinutes('-00:15') == 45 && self.at.getHours('') == 10
int(duration('0.9ns')) == 0 && int(duration('-9223372036854775808ns')) < 0
self.text.indexOf('l', 6) == -1 && self.text.lastIndexOf('l', 5) == -1 && self.text.indexOf('', 6) == 6
[0.5].filter(x, false).sum() + 1.0 == 1.0 && [self.wait].filter(x, false).sum() < self.wait
[1.0, 0.0 / 0.0].max() == 1.0 && !(dyn(1.5) in {1: 1})
"#;

const FAILING: &str = "
self.absent == 'x'
self.list[3] == 1
self.count / (self.count - 3) == 1
self.count * 9223372036854775807 > 0
self.text.substring(9) == ''
self.port.startsWith('8')
ip(self.text).family() == 4
url('http://a#' + self.text).getHost() == 'a'
uint('+' + '1') == 1u
double('1e' + '400') > 0.0
timestamp('0001-01-01T00:00:00Z') - self.wait < self.at
duration('2562047h') + self.wait > self.wait
self.at.getHours('+0100') == 11
";

const REFUSED: &str = "
self.count >
self.unknown == 1
other == 1
self.count == 'a'
self.ratio == 2
self.count
self.text.shout()
{self.list: 1}.size() == 1
self.count.all(n, true)
self.text.matches('(')
duration('1 day') > self.wait
";

fn yaml(text: &str) -> Value {
    document::read_yaml(text.as_bytes()).unwrap().value
}

fn compile(source: &str) -> Result<Program, String> {
    Compiler::default().compile(source, &Environment::default().variable("self", object_type()), &Type::Bool)
}

fn run(source: &str, object: &Value) -> Result<bool, EvalError> {
    compile(source)
        .unwrap_or_else(|why| panic!("{source}: {why}"))
        .holds(&[Input::Json(object)], &Budget::default())
}

#[test]
fn expressions_give_their_documented_values() {
    for source in TRUE.trim().lines().chain(EDGE_CASES.trim().lines()) {
        assert_eq!(run(source, &yaml(OBJECT)), Ok(true), "{source}");
    }
}

#[test]
fn failures_at_run_time_are_errors() {
    for source in FAILING.trim().lines() {
        assert!(run(source, &yaml(OBJECT)).is_err(), "{source}");
    }
}

#[test]
fn invalid_expressions_do_not_compile() {
    for source in REFUSED.trim().lines() {
        assert!(compile(source).is_err(), "{source}");
    }
}

#[test]
fn nesting_is_refused_before_it_exhausts_the_stack() {
    let nested =
        |open: &str, close: &str, depth| format!("{}true{}", open.repeat(depth), close.repeat(depth));
    for (open, close) in
        [("(", ")"), ("[", "][0]"), ("[1].all(n, ", ")"), ("false ? false : ", ""), ("", " == true")]
    {
        assert_eq!(run(&nested(open, close, 45), &json!({})), Ok(true), "{open}");
        assert!(compile(&nested(open, close, 2000)).is_err(), "{open}");
    }
}

#[test]
fn an_overlong_expression_is_refused() {
    let padded = |bytes| format!("true{}", " ".repeat(bytes - "true".len()));
    assert!(compile(&padded(MAX_SOURCE_BYTES)).is_ok());
    assert!(compile(&padded(MAX_SOURCE_BYTES + 1)).is_err());
}

#[test]
fn values_cannot_be_nested_past_the_stack() {
    let wrapped = |times| format!("[1]{}.all(x, x == x)", ".map(x, dyn([[[[[[[[[x]]]]]]]]]))".repeat(times));
    assert_eq!(run(&wrapped(25), &json!({})), Ok(true));
    assert!(compile(&wrapped(26)).is_err());
}

#[test]
fn evaluation_stops_at_the_cost_limit() {
    let object = json!({"list": (0..2000).collect::<Vec<_>>(), "text": "a".repeat(100_000)});
    let doubled = |seed: &str, step: &str| format!("[{seed}]{}", format!(".map(x, {step})").repeat(30));
    for source in [
        "self.list.all(a, self.list.all(b, a >= 0)) || true".into(),
        "self.text.replace('a', self.text) != ''".into(),
        "self.list.map(n, self.text).join() != ''".into(),
        "self.text.matches('([ab]{99}){99}c')".into(),
        "self.text.findAll('a.*b|a').size() > 0".into(),
        format!("size({}) > 0", doubled("self.text", "x + x")),
        format!("size({}) > 0", doubled("self.list", "x + x")),
        format!("{}.all(x, x == x)", doubled("dyn(1)", "dyn([x, x])")),
    ] {
        assert_eq!(run(&source, &object), Err(EvalError::OverBudget), "{source}");
    }
}

#[test]
fn the_evaluations_for_one_object_share_a_limit() {
    let (program, budget) = (compile("self.text.size() > 0").unwrap(), Budget::default());
    let object = json!({"text": "a".repeat(1_000_000)});
    assert_eq!((0..200).take_while(|_| program.holds(&[Input::Json(&object)], &budget).is_ok()).count(), 99);
    assert!(budget.is_spent());
}

#[test]
fn an_overrun_ends_the_rules_of_an_object_but_not_the_expressions_of_a_policy() {
    let (costly, cheap) = (compile("self.text.size() > 0").unwrap(), compile("true").unwrap());
    let object = json!({"text": "a".repeat(20_000_000)});
    for (budget, goes_on) in [(Budget::default(), false), (Budget::for_policy(), true)] {
        assert_eq!(costly.holds(&[Input::Json(&object)], &budget), Err(EvalError::OverBudget));
        assert_eq!(cheap.holds(&[Input::Json(&object)], &budget).is_ok(), goes_on);
    }
}

#[test]
fn a_program_knows_which_variables_it_uses() {
    let environment =
        Environment::default().variable("new", Type::Int).variable("old", Type::optional(Type::Int));
    let compile = |source| Compiler::default().compile(source, &environment, &Type::Bool).unwrap();
    assert!(!compile("[new].all(old, old > 0)").uses("old"));

    let (grows, one, two) = (compile("new > old.orValue(0)"), json!(1), json!(2));
    assert!(grows.uses("old"));
    for (old, expected) in [(Input::Absent, true), (Input::Json(&two), false)] {
        assert_eq!(grows.holds(&[Input::Json(&one), old], &Budget::default()), Ok(expected));
    }
}

#[test]
fn a_library_adds_methods_to_an_opaque_variable() {
    const AUTHORIZER: &str = "Authorizer";
    struct AllowedVerb(&'static str);

    fn call<'a>(_name: &str, arguments: &[Val<'a>], _: &Budget) -> EvalResult<'a> {
        let [Val::Opaque(_, authorizer), Val::String(verb)] = arguments else {
            return Err(EvalError::NoOverload);
        };
        let AllowedVerb(allowed) = authorizer.downcast_ref().ok_or(EvalError::NoOverload)?;
        Ok(Val::Bool(**verb == **allowed))
    }
    let declare =
        |all: &mut Signatures| all.method(&["allows"], &[Type::Opaque(AUTHORIZER), Type::String], Type::Bool);
    let without = || Environment::default().variable("authorizer", Type::Opaque(AUTHORIZER));
    let with = without().library(Library { declare, call });
    let compile =
        |source, environment: &Environment| Compiler::default().compile(source, environment, &Type::Bool);

    let source = "['get', 'delete'].filter(verb, authorizer.allows(verb)) == ['get']";
    let program = compile(source, &with).unwrap();
    let authorizer = Val::Opaque(AUTHORIZER, Rc::new(AllowedVerb("get")));
    assert_eq!(program.holds(&[Input::Value(authorizer)], &Budget::default()), Ok(true));
    assert_eq!(compile(source, &without()).err().unwrap(), "undeclared reference to 'allows'");
    assert_eq!(
        compile("authorizer.allows(1)", &with).err().unwrap(),
        "found no matching overload for 'allows' applied to '(Authorizer, int)'"
    );
}
