// Generates from a prompt of token ids, and prints each new id as soon as it is sampled.
#include <trine/model.h>

#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "usage: generate FOLDER TOKEN_ID...\n";
    return 2;
  }
  std::vector<int32_t> prompt;
  for (int i = 2; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

  trine::Model model = trine::Model::load(argv[1]);
  model.add(prompt, {.max_tokens = 32});
  while (!model.idle()) {
    for (const trine::Event& event : model.step()) {
      if (event.token) std::cout << *event.token << ' ' << std::flush;
    }
  }
  std::cout << '\n';
} catch (const trine::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
} catch (const std::logic_error&) {
  std::cerr << "token ids must be numbers\n";
  return 2;
}
