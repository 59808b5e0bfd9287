// Knows no operator. For each new kind of call it asks resolver.py, in a process of its own, for a recipe that then
// serves every batch size and length. So no framework thread ever needs the GIL, and TVM stays out of the framework.
#include <dlfcn.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <memory>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime.h"
#include "tbe_bridge.h"
extern "C" {
#include "memory.h"
}

extern char **environ;

namespace {

constexpr int64_t kOpen = -1;
constexpr size_t kRecipesOfAKind = 256;
enum Relation { kEquals, kIsAtLeast, kIsOneOrEquals };  // as in binding.py

using Numbers = std::vector<int64_t>;

struct Inputs {
    const tbe_tensor *tensors;
    int count;

    bool has(size_t index) const { return index < static_cast<size_t>(count) && tensors[index].dtype; }
    int64_t dim(const int64_t *input_and_axis) const { return tensors[input_and_axis[0]].shape[input_and_axis[1]]; }

    // `term` is a constant factor, then (input, axis) pairs.
    int64_t product(const Numbers &term) const {
        int64_t value = term[0];
        for (size_t pair = 1; pair < term.size(); pair += 2) value *= dim(&term[pair]);
        return value;
    }
};

// resolver.py writes the members in this order, each list after its length.
struct Recipe {
    std::vector<Numbers> shapes;      // of all inputs, with kOpen where any size will do
    std::vector<Numbers> conditions;  // input, axis, relation, input, axis
    std::vector<Numbers> sizes;       // the kernel's, as products
    std::vector<float> scalars;
    std::vector<std::string> output_dtypes;
    std::vector<std::vector<Numbers>> output_shapes;
    tbe_kernel kernel{};

    bool fits(const Inputs &inputs) const {
        for (size_t input = 0; input < shapes.size(); input++)
            for (size_t axis = 0; axis < shapes[input].size(); axis++)
                if (shapes[input][axis] != kOpen && shapes[input][axis] != inputs.tensors[input].shape[axis]) return false;
        for (const Numbers &condition : conditions) {
            const int64_t left = inputs.dim(&condition[0]), relation = condition[2], right = inputs.dim(&condition[3]);
            if (left != right && !(relation == kIsAtLeast && left > right) && !(relation == kIsOneOrEquals && left == 1))
                return false;
        }
        return true;
    }
};

template <typename Item>
std::istream &operator>>(std::istream &text, std::vector<Item> &items) {
    size_t count = 0;
    text >> count;
    items.resize(count);
    for (Item &item : items) text >> item;
    return text;
}

class Resolver {
public:
    std::vector<std::string> command;

    std::string ask(const std::string &question) {
        for (int attempt = 0; attempt < 2; attempt++) {  // it may have been killed since the last question
            if (socket_ < 0) start();
            std::string answer;
            if (exchange(question + "\n", answer)) return answer;
            forget();
            waitpid(process_, nullptr, 0);
        }
        throw std::runtime_error("tbe-ops: the process that compiles kernels ended; see its messages on stderr");
    }

    void forget() {
        if (socket_ >= 0) close(socket_);
        socket_ = -1;
    }

private:
    void start() {
        int ends[2];
        if (command.empty()) throw std::runtime_error("tbe-ops: the bridge was not loaded by tbe_ops.bridge.load()");
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) throw std::runtime_error(std::strerror(errno));
        std::vector<char *> words;
        for (std::string &word : command) words.push_back(&word[0]);
        words.push_back(nullptr);
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
        const int failure = posix_spawn(&process_, words[0], &actions, nullptr, words.data(), environ);
        posix_spawn_file_actions_destroy(&actions);
        close(ends[1]);
        socket_ = ends[0];
        if (failure) {
            forget();
            throw std::runtime_error("tbe-ops: cannot start " + command[0] + ": " + std::strerror(failure));
        }
    }

    bool exchange(const std::string &question, std::string &answer) {
        for (size_t sent = 0; sent < question.size();) {
            const ssize_t count = send(socket_, &question[sent], question.size() - sent, MSG_NOSIGNAL);
            if (count < 0 && errno != EINTR) return false;
            if (count > 0) sent += count;
        }
        for (char part[4096]; answer.empty() || answer.back() != '\0';) {
            const ssize_t count = recv(socket_, part, sizeof part, 0);
            if (count == 0 || (count < 0 && errno != EINTR)) return false;
            if (count > 0) answer.append(part, count);
        }
        answer.pop_back();
        return true;
    }

    int socket_ = -1;
    pid_t process_ = 0;
};

struct State {
    std::mutex resolving, looking_up;  // apart, so that known calls go on while a kernel compiles
    Resolver resolver;
    std::unordered_map<std::string, std::vector<std::shared_ptr<const Recipe>>> recipes;
};

State &state = *new State;  // never destroyed: a framework's threads may outlive main

__attribute__((constructor)) void handle_fork() {
    pthread_atfork([] { state.looking_up.lock(); }, [] { state.looking_up.unlock(); },
                   [] {
                       state.looking_up.unlock();
                       new (&state.resolving) std::mutex;
                       state.resolver.forget();
                   });
}

std::string question(const char *op_type, const char *attributes, const Inputs &inputs) {
    std::string text = std::string("[\"") + op_type + "\"," + attributes;
    for (int index = 0; index < inputs.count; index++) {
        const tbe_tensor &tensor = inputs.tensors[index];
        text += tensor.dtype ? std::string(",[\"") + tensor.dtype + '"' : ",[null";
        for (int axis = 0; tensor.dtype && axis < tensor.rank; axis++) text += "," + std::to_string(tensor.shape[axis]);
        text += "]";
    }
    return text + "]";
}

std::shared_ptr<const Recipe> resolve(const char *op_type, const char *attributes, const Inputs &inputs) {
    std::lock_guard<std::mutex> guard(state.resolving);
    const std::string answer = state.resolver.ask(question(op_type, attributes, inputs));
    if (answer[0] == '!') throw std::runtime_error(answer.substr(1));
    auto recipe = std::make_shared<Recipe>();
    std::istringstream text(answer);
    text.imbue(std::locale::classic());
    text >> recipe->shapes >> recipe->conditions >> recipe->sizes >> recipe->scalars >> recipe->output_dtypes >>
        recipe->output_shapes;
    void *library = dlopen(answer.substr(answer.find('\n') + 1).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) throw std::runtime_error(dlerror());
    recipe->kernel.plan = reinterpret_cast<decltype(tbe_kernel::plan)>(dlsym(library, "plan"));
    recipe->kernel.run = reinterpret_cast<decltype(tbe_kernel::run)>(dlsym(library, "run"));
    return recipe;
}

std::shared_ptr<const Recipe> recipe_for(const char *op_type, const char *attributes, const Inputs &inputs) {
    std::string kind = std::string(op_type) + attributes;
    for (int index = 0; index < inputs.count; index++)
        kind += inputs.has(index) ? inputs.tensors[index].dtype + (':' + std::to_string(inputs.tensors[index].rank)) : ",";
    {
        std::lock_guard<std::mutex> guard(state.looking_up);
        for (const auto &recipe : state.recipes[kind])
            if (recipe->fits(inputs)) return recipe;
    }
    auto recipe = resolve(op_type, attributes, inputs);
    std::lock_guard<std::mutex> guard(state.looking_up);
    auto &known = state.recipes[kind];
    if (known.size() == kRecipesOfAKind) known.erase(known.begin());
    known.push_back(recipe);
    return recipe;
}

void call(const char *op_type, const Recipe &recipe, const Inputs &inputs, tbe_output_fn output, void *context) {
    std::vector<void *> tensors;
    for (size_t index = 0; index < recipe.shapes.size(); index++)
        tensors.push_back(inputs.has(index) ? const_cast<void *>(inputs.tensors[index].data) : nullptr);
    bool are_all_empty = true;
    for (size_t index = 0; index < recipe.output_shapes.size(); index++) {
        Numbers shape;
        bool is_empty = false;
        for (const Numbers &term : recipe.output_shapes[index]) {
            shape.push_back(inputs.product(term));
            is_empty |= shape.back() == 0;
        }
        const tbe_tensor wanted{recipe.output_dtypes[index].c_str(), static_cast<int32_t>(shape.size()), shape.data(), nullptr};
        tensors.push_back(output(context, static_cast<int>(index), &wanted));
        if (!tensors.back() && !is_empty) throw std::runtime_error(op_type + std::string(": no memory for an output"));
        are_all_empty &= is_empty;
    }
    if (are_all_empty) return;
    Numbers sizes;
    for (const Numbers &term : recipe.sizes) sizes.push_back(inputs.product(term));
    switch (tbe_launch(&recipe.kernel, sizes.data(), tensors.data(), recipe.scalars.data())) {
        case TBE_BAD_INDEX: throw std::runtime_error(op_type + std::string(": a position lies outside its table"));
        case TBE_NO_MEMORY: throw std::runtime_error(op_type + std::string(": out of memory"));
    }
}

}  // namespace

const char *tbe_call(const char *op_type, const char *attributes, const tbe_tensor *inputs, int input_count,
                     tbe_output_fn output, void *context) {
    thread_local std::string message;
    try {
        const Inputs given{inputs, input_count};
        call(op_type, *recipe_for(op_type, attributes, given), given, output, context);
        return nullptr;
    } catch (const std::exception &error) {
        return (message = error.what()).c_str();
    }
}

void *tbe_output_allocate(size_t bytes) { return tbe_allocate(bytes); }

void tbe_output_release(void *data) { tbe_release(data); }

void tbe_configure(const char *const *command, int threads) {
    std::lock_guard<std::mutex> guard(state.resolving);
    for (state.resolver.command.clear(); *command; command++) state.resolver.command.emplace_back(*command);
    tbe_set_threads(threads);
}
