#include "engine/program.h"

#include <charconv>

namespace mxops::engine {
namespace {

constexpr int64_t kLargestOffset = int64_t{1} << 31;
constexpr int64_t kMostChannels = 1 << 24;
constexpr int64_t kLongestWindow = 1 << 20;
constexpr int kMostSlots = 1 << 12;
constexpr int kMostInputs = 16;
constexpr int kTopByte = 255;

// In the order of the enumerations.
constexpr std::array<std::string_view, 3> kKinds{"floats", "codes", "signs"};
constexpr std::array<std::string_view, 3> kForms{"planes", "pixels", "bytes"};
constexpr std::array<std::string_view, 3> kMargins{"constant", "edge", "reflect"};
constexpr std::array<std::string_view, 9> kSources{
    "input", "pick", "flatten", "maximum", "average", "convolve", "transpose", "rows", "output"};
constexpr std::array<std::string_view, 17> kOperations{
    "scale",         "divide", "clip",     "leak",  "round",  "sign",
    "sigmoid",       "tanh",   "look_up",  "keep",  "recall", "add_kept",
    "multiply_kept", "add",    "multiply", "store", "encode"};
constexpr std::array kConstantCounts{2, 1, 2, 1, 0, 0, 0, 0, 1, 0, 0, 1, 0, 1, 0, 0, 2};

class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  Program read() {
    while (program_.steps.empty() || program_.steps.back().source != Source::kOutput) {
      Kind kind{};
      Source source{};
      if (accept(kKinds, kind)) {
        read_tensor(kind);
      } else if (accept(kSources, source)) {
        read_step(source);
      } else {
        fail("a tensor or a step");
      }
    }
    if (!peek().empty()) fail("the end");
    return std::move(program_);
  }

 private:
  // Which channels of a tensor are written, and by which step the last of them.
  struct Progress {
    std::vector<Range> written;
    int64_t missing = 0;
    size_t writer = 0;
  };

  [[noreturn]] void fail(const char* wanted) {
    const std::string_view word = peek().substr(0, 20);
    const bool is_plain = std::all_of(word.begin(), word.end(), [](char c) { return c > ' '; });
    const std::string found = word.empty() ? "it ends" : "it has '" + std::string(word) + "'";
    refuse("the program is damaged: " + (is_plain ? found : "it has an odd character") +
           " in step " + std::to_string(program_.steps.size()) + ", where " + wanted + " belongs");
  }

  std::string_view peek() {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(kGaps)));
    return rest_.substr(0, rest_.find_first_of(kGaps));
  }

  template <class Names, class Choice>
  bool accept(const Names& names, Choice& choice) {
    const auto* found = std::find(names.begin(), names.end(), peek());
    if (found == names.end()) return false;
    rest_.remove_prefix(found->size());
    choice = static_cast<Choice>(found - names.begin());
    return true;
  }

  template <class T = int64_t>
  T integer(int64_t least, int64_t most, const char* what) {
    const std::string_view word = peek();
    int64_t value = 0;
    const char* end = word.data() + word.size();
    const auto result = std::from_chars(end - word.size(), end, value);
    if (result.ec != std::errc() || result.ptr != end || value < least || value > most) fail(what);
    rest_.remove_prefix(word.size());
    return static_cast<T>(value);
  }

  int64_t channels() { return integer(1, kMostChannels, "a number of channels"); }

  // There may be one, or any number that divides `channels`. With 0, any number.
  Constant constant(int64_t channels) {
    const Constant read{integer(0, kLargestOffset, "an offset"),
                        integer(1, kMostChannels, "a length")};
    if (channels % read.count != 0) fail("a constant of another length");
    return read;
  }

  int tensor() {
    return integer<int>(0, static_cast<int64_t>(program_.tensors.size()) - 1, "a tensor");
  }

  int complete_tensor() {
    const int index = tensor();
    const Progress& progress = progress_[index];
    if (progress.missing > 0 || progress.writer == program_.steps.size()) {
      fail("a tensor that earlier steps have written");
    }
    return index;
  }

  void read_tensor(Kind kind) {
    Tensor tensor{kind, channels(), kind == Kind::kSigns ? 2 : 0, {}, 0};
    if (kind == Kind::kCodes) {
      tensor.top = integer<int>(1, kTopByte, "the highest code");
      tensor.zero = constant(tensor.channels);
    }
    if (kind != Kind::kFloats) tensor.border = integer<int>(-kTopByte, kTopByte, "a level");
    program_.tensors.push_back(tensor);
    progress_.push_back({{}, tensor.channels, 0});
  }

  void read_windows(Step& step, int least_kernel, bool may_crop) {
    const int64_t least_margin = may_crop ? -kLongestWindow : 0;
    for (Window& window : step.windows) {
      window = {integer(least_kernel, kLongestWindow, "a kernel"),
                integer(1, kLongestWindow, "a stride"),
                integer(1, step.is_layer() ? kLongestWindow : 1, "a dilation"),
                integer(least_margin, kLongestWindow, "a padding"),
                integer(least_margin, kLongestWindow, "a padding")};
    }
  }

  Weights weights(bool may_be_floats) {
    Weights read{integer(0, kLargestOffset, "an offset"), integer<int>(1, kFloatBits, "a width"),
                 integer<int>(-kTopByte, 0, "a level"), integer<int>(1, 2, "a spacing")};
    if (read.are_floats() ? !may_be_floats : read.bits > 8) fail("a width of up to 8 bits");
    return read;
  }

  void read_layer(Step& step, const Tensor& data) {
    step.channels = channels();
    step.groups = channels();
    if (step.channels % step.groups != 0 || data.channels % step.groups != 0) {
      fail("a number of groups that divides the channels");
    }
    read_windows(step, 1, step.source == Source::kTranspose);
    step.weights = weights(data.kind == Kind::kFloats);
    if (step.source == Source::kTranspose) {
      step.spread = {step.windows[0].stride, step.windows[1].stride};
      step.channels = size_of(step.channels, step.phases());
      if (step.channels > kMostChannels) fail("a smaller stride");
    }
  }

  void read_pick(Step& step) {
    step.list = constant(0);
    step.channels = step.list.count;
    for (Window& window : step.windows) {
      window.before = integer(-kLongestWindow, kLongestWindow, "a margin");
      window.after = integer(-kLongestWindow, kLongestWindow, "a margin");
    }
    if (!accept(kMargins, step.margin)) fail("a kind of margin");
    step.fill = constant(1);
  }

  void read_source(Step& step) {
    step.tensor = complete_tensor();
    const Tensor& data = program_.tensors[step.tensor];
    step.channels = data.channels;
    if (step.is_layer()) {
      read_layer(step, data);
    } else if (step.source == Source::kPick) {
      read_pick(step);
    } else if (step.source == Source::kFlatten) {
      step.channels = channels();
    } else if (step.source == Source::kRows) {
      if (data.channels != 1 || data.kind != Kind::kFloats) fail("a tensor of row numbers");
      step.channels = channels();
      step.groups = channels();
      step.weights = weights(false);
      step.list = constant(step.groups);
    } else if (step.source == Source::kOutput) {
      if (!accept(kForms, step.form)) fail("a form");
      if ((step.form == Form::kBytes) == (data.kind == Kind::kFloats)) fail("the tensor's form");
    } else {
      read_windows(step, 0, false);
      step.flag = integer<bool>(0, 1, "0 or 1");
    }
  }

  void read_step(Source source) {
    Step& step = program_.steps.emplace_back();
    step.source = source;
    if (source == Source::kInput) {
      step.tensor = integer<int>(0, kMostInputs - 1, "the number of an input");
      step.channels = channels();
      if (!accept(kForms, step.form)) fail("a form");
      if (step.form == Form::kBytes) step.mask = integer<int>(1, kTopByte, "a mask");
    } else {
      read_source(step);
    }
    if (source == Source::kOutput) return;
    bool unused = false;
    if (source != Source::kTranspose && accept(std::array{kSpread}, unused)) {
      for (int64_t& factor : step.spread) factor = integer(1, kLongestWindow, "a factor");
      if (step.channels % step.phases() != 0) fail("a spread that divides the channels");
    }
    kept_.assign(kMostSlots, false);
    for (Operation operation{}; accept(kOperations, operation);) {
      step.chain.push_back(instruction(operation, step));
    }
  }

  Instruction instruction(Operation operation, const Step& step) {
    Instruction read{operation, 0, 0, {}};
    if (read.writes()) {
      read_destination(read, step.channels_written());
    } else if (read.reads()) {
      read.target = complete_tensor();
      if (program_.tensors[read.target].channels != step.channels_written()) {
        fail("a tensor with the step's channels");
      }
    } else if (operation >= Operation::kKeep) {
      read.target = integer<int>(0, kMostSlots - 1, "a slot");
      if (operation != Operation::kKeep && !kept_[read.target]) fail("a slot that is kept");
      kept_[read.target] = true;
      program_.slots = std::max(program_.slots, read.target + 1);
    }
    for (int i = 0; i < kConstantCounts[static_cast<int>(operation)]; ++i) {
      read.constants[i] = constant(operation == Operation::kLookUp ? 0 : step.channels);
    }
    return read;
  }

  void read_destination(Instruction& store, int64_t count) {
    store.target = tensor();
    const Tensor& target = program_.tensors[store.target];
    if ((store.operation == Operation::kStore) != (target.kind == Kind::kFloats)) {
      fail("a tensor of another kind");
    }
    store.channel = integer(0, target.channels - count, "a channel of the tensor");
    Progress& progress = progress_[store.target];
    for (const Range& other : progress.written) {
      if (other.begin < store.channel + count && store.channel < other.end) fail("a free channel");
    }
    progress.written.push_back({store.channel, store.channel + count});
    progress.missing -= count;
    progress.writer = program_.steps.size();
  }

  static constexpr std::string_view kSpread = "spread";
  static constexpr std::string_view kGaps{" ,;\0", 4};

  std::string_view rest_;
  Program program_;
  std::vector<Progress> progress_;
  std::vector<bool> kept_;
};

}  // namespace

Program read_program(std::string_view text) { return Reader(text).read(); }

}  // namespace mxops::engine
