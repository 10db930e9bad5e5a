// Reads the PTX that nvcc and NVRTC write.
#include <algorithm>
#include <charconv>
#include <cstring>
#include <unordered_map>

#include "program.h"
#include "traffic.h"

namespace sim {
namespace {

using Token = std::string_view;

bool is_letter(char c) { return isalnum(c) || c == '_' || c == '%' || c == '$'; }

// A directive ends at the next dot, and any other word keeps its dots.
std::vector<Token> tokens_of(Token text) {
  std::vector<Token> tokens;
  for (size_t at = 0, end; at < text.size(); at = end) {
    const Token rest = text.substr(at);
    end = at + 1;
    if (isspace(rest[0])) continue;
    if (rest.starts_with("//") || rest.starts_with(".loc\t") || rest.starts_with(".file\t")) {
      end = text.find('\n', at);
      continue;
    }
    if (rest[0] == '"') end = text.find('"', end) + 1;
    const bool is_word = is_letter(rest[0]);
    while ((is_word || rest[0] == '.') && end < text.size()) {
      if (is_word && text.substr(end, 2) == "::") {
        end += 2;
      } else if (is_letter(text[end]) || (is_word && text[end] == '.')) {
        ++end;
      } else {
        break;
      }
    }
    tokens.push_back(text.substr(at, end - at));
  }
  return tokens;
}

class Cursor {
 public:
  Cursor(const Module& module, size_t place) : place(place), tokens_(module.tokens) {}

  bool at_end() const { return place >= tokens_.size(); }
  Token peek(size_t ahead = 0) const {
    return place + ahead < tokens_.size() ? tokens_[place + ahead] : "";
  }
  Token next() {
    if (at_end()) fault("the PTX ends early");
    return tokens_[place++];
  }
  bool take(Token token) { return peek() == token && ++place; }
  void expect(Token token) {
    if (!take(token)) refuse(peek());
  }
  void skip_past(Token token) {
    while (next() != token) continue;
  }
  void skip_braces() {
    skip_past("{");
    for (int depth = 1; depth; next()) depth += (peek() == "{") - (peek() == "}");
  }
  bool at_number() const { return peek() == "-" || (!at_end() && isdigit(peek()[0])); }

  // A float is written as its bits, after 0f or 0d.
  u64 number() {
    if (take("-")) return -number();
    Token digits = next();
    const bool hex = digits.size() > 2 && digits[0] == '0' && strchr("xXfFdD", digits[1]);
    if (digits.ends_with('U')) digits.remove_suffix(1);
    u64 value = 0;
    const char* end = digits.data() + digits.size();
    if (std::from_chars(digits.data() + 2 * hex, end, value, hex ? 16 : 10).ptr != end) {
      refuse(digits);
    }
    return value;
  }

  [[noreturn]] static void refuse(Token token) {
    fault("the simulator does not know `" + std::string(token) + "`");
  }

  size_t place;

 private:
  const std::vector<Token>& tokens_;
};

struct Declaration {
  std::string name;
  u64 alignment = 1, element = 0, size = 0;

  // Puts it after `end`, and moves that past it.
  Variable place(u64& end) const {
    const u64 offset = (end + alignment - 1) / alignment * alignment;
    end = offset + size;
    return {name, offset, size};
  }
};

// What follows the name of a space, as in `.align 4 .b8 tile[128]`.
Declaration declaration(Cursor& in) {
  Declaration found;
  bool is_pointer = false;  // Then a space and an alignment are those of its target.
  while (in.peek().starts_with('.')) {
    const Token word = in.next();
    if (const Type type = type_named(word.substr(1)); type.kind) {
      found.size = found.element = type.bits * type.count / 8;
    } else if (word == ".align") {
      const u64 alignment = in.number();
      if (!is_pointer) found.alignment = alignment;
    } else if (!(is_pointer |= word == ".ptr")) {
      in.refuse(word);
    }
  }
  found.alignment = std::max(found.alignment, found.element);
  found.name = in.next();
  for (; in.take("["); in.expect("]")) found.size *= in.peek() == "]" ? 0 : in.number();
  return found;
}

// An array of no size is the launch's dynamic shared memory.
Symbol declare_shared(Module& module, const Declaration& variable) {
  if (variable.size) module.shared.push_back({"shared " + variable.name, 0, variable.size});
  const u64 region = variable.size ? module.shared.size() - 1 : 0;
  return {{.constant = window_address(region)}, Space::kShared, variable.size};
}

u64 initial_value(Cursor& in, const Module& module) {
  if (in.at_number()) return in.number();
  const bool generic = in.take("generic") && in.take("(");
  const auto symbol = module.symbols.find(in.peek());
  if (symbol == module.symbols.end()) in.refuse(in.peek());
  in.next();
  if (generic) in.expect(")");
  return symbol->second.address.constant + (in.take("+") ? in.number() : 0);
}

void read_global(Cursor& in, Module& module) {
  const Declaration variable = declaration(in);
  const u64 address = allocate(std::make_unique<Region>(variable.name, variable.size));
  module.symbols[variable.name] = {{.constant = address}, Space::kGlobal, variable.size};
  std::fill_n(global_bytes(address, variable.size), variable.size, 0);
  if (in.take("=")) {
    const bool braced = in.take("{");
    u64 next = address;
    do {
      const u64 value = initial_value(in, module);
      std::memcpy(global_bytes(next, variable.element), &value, variable.element);
      next += variable.element;
    } while (in.take(","));
    if (braced) in.expect("}");
  }
  in.expect(";");
}

void read_header(Cursor& in, Module& module, bool is_kernel) {
  Function function{.module = &module, .is_kernel = is_kernel};
  auto read_list = [&](std::vector<Variable>& list) {
    if (!in.take("(")) return;
    for (; !in.take(")"); in.take(",")) {
      in.expect(".param");
      list.push_back(declaration(in).place(function.parameter_bytes));
    }
  };
  read_list(function.results);
  function.name = in.next();
  read_list(function.parameters);
  while (in.peek() != "{" && in.peek() != ";") {
    if (in.next() != ".maxntid") continue;
    function.most_threads = in.number();
    while (in.take(",")) function.most_threads *= in.number();
  }
  if (!in.take(";")) {
    function.body = in.place;
    in.skip_braces();
  }
  Function& known = module.functions[function.name];
  if (!known.body) known = std::move(function);
}

class BodyReader {
 public:
  explicit BodyReader(Function& function)
      : function_(function), module_(*function.module), in_(module_, function.body) {}

  void read() {
    function_.locals = {{"a call's parameters", 0, function_.parameter_bytes}};
    scopes_.emplace_back();
    name_special_registers();
    for (const auto* list : {&function_.results, &function_.parameters}) {
      for (const Variable& variable : *list) name_parameter(variable, function_.is_kernel);
    }
    in_.expect("{");
    read_scope(function_.is_kernel ? 0 : function_.parameter_bytes);
    if (!scopes_[0].jumps.empty()) in_.refuse(scopes_[0].jumps[0].label);
    code.push_back({.name = "ret"});
    decode(code.back());
    for (Variable& variable : function_.locals) {
      variable.offset = function_.local_bytes;
      function_.local_bytes += variable.size;
    }
  }

  std::vector<Instruction> code;

 private:
  // An operand that is to hold the place of a label.
  struct Jump {
    Token label;
    size_t instruction, operand;
  };
  struct Scope {
    std::unordered_map<std::string, Symbol> symbols;
    std::unordered_map<Token, size_t> labels;
    std::vector<Jump> jumps;
  };

  void name(const std::string& name, Symbol symbol) { scopes_.back().symbols[name] = symbol; }

  void name_special_registers() {
    u32 reg = kTid;
    for (std::string vector : {"%tid.", "%ntid.", "%ctaid.", "%nctaid."}) {
      for (char axis : {'x', 'y', 'z'}) name(vector + axis, {{reg++}});
    }
    name("%laneid", {{kLaneId}});
    name("%warpid", {{kWarpId}});
    name("_", {{kSink}});
    name("WARP_SZ", {{.constant = kWarp}});
  }

  void name_parameter(const Variable& variable, bool of_kernel) {
    const Operand address{of_kernel ? kZero : kFrame, false, window_address(0) + variable.offset};
    name(variable.name, {address, of_kernel ? Space::kParam : Space::kLocal, variable.size});
  }

  const Symbol& symbol(Token token) const {
    const std::string name(token);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (auto at = scope->symbols.find(name); at != scope->symbols.end()) return at->second;
    }
    if (auto at = module_.symbols.find(name); at != module_.symbols.end()) return at->second;
    in_.refuse(token);
  }

  // Reads up to a closing brace. The scope's `.param` variables start at `parameters_end`.
  void read_scope(u64 parameters_end) {
    scopes_.emplace_back();
    while (!in_.take("}")) {
      if (in_.take("{")) {
        read_scope(parameters_end);
      } else if (in_.peek(1) == ":") {
        read_label();
      } else if (in_.peek().starts_with('.')) {
        read_directive(parameters_end);
      } else if (!in_.take(";")) {
        read_instruction();
      }
    }
    const Scope closed = std::move(scopes_.back());
    scopes_.pop_back();
    for (const Jump& jump : closed.jumps) {
      if (auto label = closed.labels.find(jump.label); label != closed.labels.end()) {
        code[jump.instruction].operands[jump.operand].constant = label->second;
      } else {
        scopes_.back().jumps.push_back(jump);
      }
    }
  }

  void read_label() {
    const Token label = in_.next();
    in_.expect(":");
    if (!in_.take(".branchtargets")) {
      scopes_.back().labels[label] = code.size();
      return;
    }
    for (; !in_.take(";"); in_.take(",")) tables_[label].push_back(in_.next());
  }

  void read_directive(u64& parameters_end) {
    const Token directive = in_.next();
    if (directive == ".reg") {
      read_registers();
    } else if (directive == ".param") {
      name_parameter(declaration(in_).place(parameters_end), false);
      function_.locals[0].size = std::max(function_.locals[0].size, parameters_end);
    } else if (directive == ".local") {
      const Declaration variable = declaration(in_);
      if (variable.size > 512 << 10) fault("a thread has at most 512 KiB of local memory");
      const Operand address{kFrame, false, window_address(function_.locals.size())};
      name(variable.name, {address, Space::kLocal, variable.size});
      function_.locals.push_back({"local memory", 0, variable.size});
    } else if (directive == ".shared") {
      const Declaration variable = declaration(in_);
      name(variable.name, declare_shared(module_, variable));
    } else if (directive == ".pragma") {
      in_.next();
    } else {
      in_.refuse(directive);
    }
    in_.expect(";");
  }

  void read_registers() {
    if (const Token type = in_.next(); !type_named(type.substr(1)).kind) in_.refuse(type);
    do {
      const std::string stem(in_.next());
      if (!in_.take("<")) {
        name(stem, {{function_.registers++}});
        continue;
      }
      for (u64 k = 0, count = in_.number(); k < count; ++k) {
        name(stem + std::to_string(k), {{function_.registers++}});
      }
      in_.expect(">");
    } while (in_.take(","));
  }

  void read_instruction() {
    Instruction instruction;
    if (in_.take("@")) instruction.guard = read_value(instruction);
    instruction.name = in_.next();
    const Token opcode = instruction.name.substr(0, instruction.name.find('.'));
    if (opcode == "bra") {
      add_jump(instruction, in_.next());
    } else if (opcode == "brx") {
      instruction.operands.push_back(read_value(instruction));
      in_.expect(",");
      for (Token label : tables_[in_.next()]) add_jump(instruction, label);
    } else if (opcode == "call") {
      read_call(instruction);
    } else {
      read_operands(instruction, opcode == "setp" || opcode == "shfl");
    }
    in_.expect(";");
    decode(instruction);
    code.push_back(std::move(instruction));
  }

  void add_jump(Instruction& instruction, Token label) {
    scopes_.back().jumps.push_back({label, code.size(), instruction.operands.size()});
    instruction.operands.emplace_back();
  }

  // The operands are the addresses of the results, and then of the arguments.
  void read_call(Instruction& instruction) {
    auto read_list = [&] {
      if (!in_.take("(")) return;
      for (; !in_.take(")"); in_.take(",")) instruction.operands.push_back(read_value(instruction));
      in_.take(",");
    };
    read_list();
    const auto callee = module_.functions.find(in_.peek());
    if (callee == module_.functions.end()) fault("the simulator cannot call through a pointer");
    instruction.callee = &callee->second;
    in_.next();
    in_.take(",");
    read_list();
  }

  // With `has_pair`, the first operand is `d|p`, of which the text may leave out the second.
  void read_operands(Instruction& instruction, bool has_pair) {
    auto& operands = instruction.operands;
    for (; in_.peek() != ";"; in_.take(",")) {
      if (in_.take("{")) {
        instruction.starts_with_vector |= operands.empty();
        for (; !in_.take("}"); in_.take(",")) operands.push_back(read_value(instruction));
        continue;
      }
      const bool bracketed = in_.take("[");
      operands.push_back(read_value(instruction));
      if (bracketed) in_.expect("]");
      if (has_pair && operands.size() == 1) {
        operands.push_back(in_.take("|") ? read_value(instruction) : Operand{kSink});
      }
    }
  }

  // Leaves the space of a variable that it names in the instruction.
  Operand read_value(Instruction& instruction) {
    if (in_.at_number()) return {.constant = in_.number()};
    const bool negated = in_.take("!");
    const Symbol& named = symbol(in_.next());
    if (named.space != Space::kGeneric) instruction.space = named.space;
    return {named.address.reg, negated,
            named.address.constant + (in_.take("+") ? in_.number() : 0)};
  }

  void decode(Instruction& instruction) const {
    // Only a kernel's parameters have a space of their own. Those of calls are local.
    const bool of_call = !function_.is_kernel || instruction.space == Space::kLocal;
    for (auto family : {decode_transfer, decode_control, decode_float, decode_integer}) {
      Words words(instruction.name);
      instruction.type = words.type, instruction.source = words.source;
      instruction.run = family(words, instruction);
      if (!instruction.run) continue;
      if (instruction.space == Space::kParam && of_call) instruction.space = Space::kLocal;
      if (words.all_taken()) return;
      break;
    }
    fault("the simulator does not know the instruction `" + std::string(instruction.name) + "`");
  }

  Function& function_;
  Module& module_;
  Cursor in_;
  std::vector<Scope> scopes_;
  std::unordered_map<Token, std::vector<Token>> tables_;
};

}  // namespace

Module::Module(std::string ptx) : text(std::move(ptx)), tokens(tokens_of(text)) {
  for (Cursor in(*this, 0); !in.at_end();) {
    const Token word = in.next();
    if (word == ".entry" || word == ".func") {
      read_header(in, *this, word == ".entry");
    } else if (word == ".global" || word == ".const") {
      read_global(in, *this);
    } else if (word == ".shared") {
      const Declaration variable = declaration(in);
      symbols[variable.name] = declare_shared(*this, variable);
      in.expect(";");
    } else if (word == ".version") {
      // PTX 9.5 came with CUDA 13.5, and so on, to within a minor version.
      const Token version = in.next();
      cuda = 1000 * (atoi(version.data()) + 4) + 10 * atoi(&version[version.find('.') + 1]);
    } else if (word == ".target" || word == ".address_size") {
      if (in.peek().starts_with("sm_")) arch = atoi(in.peek().data() + 3);
      do in.next();
      while (in.take(","));
    } else if (word == ".section") {
      in.skip_braces();
    } else if (word != ".visible" && word != ".weak" && word != ".extern") {
      in.refuse(word);
    }
  }
}

void Module::prepare(Function& function) {
  if (!function.body || !function.code.empty()) return;
  BodyReader reader(function);
  reader.read();
  function.code = std::move(reader.code);
  mark_loops(function.code);
  try {
    for (const Instruction& instruction : function.code) {
      if (instruction.callee) prepare(*instruction.callee);
    }
  } catch (...) {
    function.code.clear();
    throw;
  }
}

Type type_named(std::string_view word) {
  static const std::unordered_map<Token, Type> types{
      {"pred", {'p', 1}},  {"b8", {'b', 8}},        {"b16", {'b', 16}},      {"b32", {'b', 32}},
      {"b64", {'b', 64}},  {"u8", {'u', 8}},        {"u16", {'u', 16}},      {"u32", {'u', 32}},
      {"u64", {'u', 64}},  {"s8", {'s', 8}},        {"s16", {'s', 16}},      {"s32", {'s', 32}},
      {"s64", {'s', 64}},  {"f32", {'f', 32}},      {"f64", {'f', 64}},      {"f16", {'h', 16}},
      {"bf16", {'g', 16}}, {"f16x2", {'h', 16, 2}}, {"bf16x2", {'g', 16, 2}}};
  const auto found = types.find(word);
  return found == types.end() ? Type() : found->second;
}

Words::Words(std::string_view name) {
  for (size_t at = 0, end; at < name.size(); at = end + 1) {
    end = std::min(name.find('.', at), name.size());
    const Token word = name.substr(at, end - at);
    if (at == 0) {
      opcode = word;
    } else if (const Type named = type_named(word); named.kind && !source.kind) {
      (type.kind ? source : type) = named;
    } else {
      rest_.push_back(word);
    }
  }
}

bool Words::take(std::string_view word) { return std::erase(rest_, word); }

int Words::take_any(std::initializer_list<std::string_view> choices) {
  for (const Token& choice : choices) {
    if (take(choice)) return &choice - choices.begin();
  }
  return -1;
}

}  // namespace sim
