// Runs a list of ops in one call from Python. passes/chains.py writes the program.
//
// A program is words between spaces. It begins with the number of its inputs, which fill the first registers. Each
// instruction then fills the next register: an op's name and its arguments, or `item` with a register and an index.
// The last is `return` with a list of registers. An argument's first letter gives its type, and a list is in brackets.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>

#include <bit>
#include <sstream>

#include "bindings/arguments.h"

namespace awq::chain {
namespace {

using at::Tensor;
using c10::IValue;
using Registers = std::vector<IValue>;

struct Argument {
  IValue constant;
  int64_t source = -1;     // its register, if it is in one
  c10::TypePtr item_type;  // if it is a list that has to be built
  std::vector<Argument> items;

  IValue in(const Registers& registers) const {
    if (!item_type) return source < 0 ? constant : registers[source];
    c10::impl::GenericList list(item_type);
    list.reserve(items.size());
    for (const Argument& item : items) list.push_back(item.in(registers));
    return list;
  }
};

struct Instruction {
  std::optional<c10::OperatorHandle> op;  // without one, it takes an item
  std::vector<Argument> arguments;
  std::vector<int64_t> released;  // the registers that nothing reads after it
};

struct Program {
  size_t num_inputs = 0;
  std::vector<Instruction> instructions;
  Argument results;
};

class Parser {
 public:
  explicit Parser(std::string_view source) : words_(std::string(source)) {}

  Program program() {
    Program found;
    found.num_inputs = std::stoull(word());
    last_reader_.assign(found.num_inputs, -1);
    for (std::string name = word(); name != "return"; name = word()) {
      found.instructions.push_back(instruction(name));
      last_reader_.push_back(place_++);
    }
    found.results = argument(word(), c10::ListType::create(c10::AnyType::get()));
    for (size_t index = found.num_inputs; index < last_reader_.size(); ++index)
      if (last_reader_[index] < place_) found.instructions[last_reader_[index]].released.push_back(index);
    return found;
  }

 private:
  std::string word() {
    std::string found;
    TORCH_CHECK(static_cast<bool>(words_ >> found), "the chain ends before its return");
    return found;
  }

  Instruction instruction(const std::string& name) {
    Instruction found;
    if (name == "item") {
      for (int count = 0; count < 2; ++count) found.arguments.push_back(argument(word(), c10::AnyType::get()));
      return found;
    }
    found.op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
    for (const auto& wanted : found.op->schema().arguments()) found.arguments.push_back(argument(word(), wanted.type()));
    return found;
  }

  Argument argument(const std::string& first, const c10::TypePtr& type) {
    Argument found;
    if (first == "[") {
      const auto list = type->cast<c10::ListType>();
      TORCH_CHECK(list, "the chain has a list in the place of ", type->str());
      found.item_type = list->getElementType();
      for (std::string next = word(); next != "]"; next = word()) found.items.push_back(argument(next, found.item_type));
    } else if (first[0] == 'v') {
      found.source = std::stoll(first.substr(1));
      last_reader_.at(found.source) = place_;
    } else {
      found.constant = constant(first[0], first.substr(1));
    }
    return found;
  }

  static IValue constant(char kind, const std::string& text) {
    if (kind == 'n') return {};
    if (kind == 's') return text;
    if (kind == 'b') return text == "1";
    if (kind == 'i') return int64_t(std::stoll(text));
    if (kind == 'f') return std::bit_cast<double>(int64_t(std::stoll(text)));  // its bits, which no locale changes
    if (kind == 't' && text == "float32") return at::kFloat;
    if (kind == 't' && text == "float16") return at::kHalf;
    TORCH_CHECK(kind == 't' && text == "bfloat16", "the chain has the unknown argument ", kind, text);
    return at::kBFloat16;
  }

  std::istringstream words_;
  std::vector<int64_t> last_reader_;  // of each register
  int64_t place_ = 0;
};

// Python holds our objects as tensors whose memory they are, so they end with their last reference.
template <class T>
void destroy(void* object) { delete static_cast<T*>(object); }

template <class T>
Tensor handle_of(T object) {
  T* owned = new T(std::move(object));
  return at::for_blob(owned, {1}).context(owned, &destroy<T>).options(at::device(at::kCPU).dtype(at::kByte)).make_tensor();
}

template <class T>
const T& object_of(const Tensor& handle) {
  const T* object = handle.storage().data_ptr().cast_context<T>(&destroy<T>);
  TORCH_CHECK(object, "expected the result of parse_chain or hold_tensors");
  return *object;
}

Tensor parse(std::string_view source) { return handle_of(Parser(source).program()); }

Tensor hold(at::TensorList tensors) { return handle_of(Registers(tensors.begin(), tensors.end())); }

IValue execute(const Instruction& instruction, const Registers& registers, c10::Stack& stack) {
  stack.clear();
  for (const Argument& argument : instruction.arguments) stack.push_back(argument.in(registers));
  if (!instruction.op) return stack[0].toList().get(stack[1].toInt());
  instruction.op->callBoxed(stack);
  if (stack.size() == 1) return std::move(stack[0]);
  c10::impl::GenericList several(c10::AnyType::get());
  for (IValue& result : stack) several.push_back(std::move(result));
  return several;
}

void run(const c10::OperatorHandle&, c10::Stack* call) {
  const IValue given = torch::jit::pop(*call), held = torch::jit::pop(*call), handle = torch::jit::pop(*call);
  const Program& program = object_of<Program>(handle.toTensor());
  Registers registers;
  registers.reserve(program.num_inputs + program.instructions.size());
  if (!held.isNone()) registers = object_of<Registers>(held.toTensor());
  for (const IValue& tensor : given.toListRef()) registers.push_back(tensor);
  TORCH_CHECK(registers.size() == program.num_inputs, "the chain takes ", program.num_inputs, " tensors, not ", registers.size());
  c10::Stack stack;
  for (const Instruction& instruction : program.instructions) {
    registers.push_back(execute(instruction, registers, stack));
    for (const int64_t index : instruction.released) registers[index] = IValue();
  }
  call->push_back(program.results.in(registers));
}

}  // namespace

AWQ_BINDINGS(library) {
  library.def("parse_chain", &parse);
  library.def("hold_tensors", &hold);
  library.def("run_chain(Tensor program, Tensor? held, Tensor[] given) -> Any", torch::CppFunction::makeFromBoxedFunction<&run>());
}

}  // namespace awq::chain
