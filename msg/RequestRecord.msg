# Any request with its complete result, and the inputs that `tokag replay` needs to repeat it.

ExtendedRequest request
Articulation[<=1] articulation
