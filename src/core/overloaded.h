#pragma once

namespace trine {

// One visitor made of a lambda for each alternative of a variant. With std::visit, an alternative
// that has no lambda is a compile error.
template <class... Lambdas>
struct Overloaded : Lambdas... {
  using Lambdas::operator()...;
};

template <class... Lambdas>
Overloaded(Lambdas...) -> Overloaded<Lambdas...>;

}  // namespace trine
